from unittest import mock

import pytest
import torch

from hetkern.backend import Replaying
from hetkern.training.adam import Adam, _in_pieces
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


@pytest.mark.parametrize("device", DEVICES)
def test_each_call_of_the_kernel_has_one_device_and_dtype(device):
    kinds = [(device, torch.float32), (device, torch.float64), ("cpu", torch.float32), (device, torch.float32)]
    parameters = [torch.zeros(3, device=where, dtype=dtype, requires_grad=True) for where, dtype in kinds]
    for p in parameters:
        p.grad = torch.ones_like(p)
    with mock.patch.object(torch, "_fused_adam_", wraps=torch._fused_adam_) as kernel:
        Adam(parameters, 0.5).step()
    assert all(len({(p.device, p.dtype) for p in call.args[0]}) == 1 for call in kernel.call_args_list)
    assert [x for p in parameters for x in p.tolist()] == pytest.approx([-0.5] * 12, abs=1e-4)


def test_pieces_are_views_that_keep_their_step_counts():
    parameters = [torch.zeros(shape) for shape in [(3001, 63), (), (0, 4), (5,)]]
    (pieces,), steps = _in_pieces([parameters], list(torch.arange(1.0, 5.0)))
    torch._foreach_add_(pieces, steps)
    assert len(pieces) > 10 and all((p == nth).all() for nth, p in enumerate(parameters, 1))
