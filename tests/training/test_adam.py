import pytest
import torch

from hetkern.backend import Replaying
from hetkern.training.adam import Adam
from tests.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_follows_torch_in_a_replayed_step_with_a_parameter_that_rests(device):
    ours = [torch.randn(shape, device=device, requires_grad=True) for shape in [(3001, 63), (5,), (), (64, 64)]]
    exact = [p.detach().double().requires_grad_() for p in ours]
    optimisers = Adam(ours, 0.01, 0.1), torch.optim.Adam(exact, 0.01, weight_decay=0.1)
    optimisers[0].step()  # before any gradient
    for step in range(4):
        for nth, (p, q) in enumerate(zip(ours, exact, strict=True)):
            p.grad = None if nth == step else torch.randn_like(p)
            q.grad = None if nth == step else p.grad.double()
        with Replaying():
            for optimiser in optimisers:
                optimiser.step()
    torch.testing.assert_close(ours, [q.float() for q in exact], rtol=0, atol=1e-4)
