import pytest
import torch

from hetkern.training.capture import Captured
from tests.support import DEVICES, needs_gpu


@pytest.mark.parametrize("device", DEVICES)
def test_each_call_takes_effect_once_with_its_own_arguments(device):
    total = torch.zeros((), device=device)
    step = Captured(lambda batch, factor: total.add_(factor * batch["x"].sum()).clone(), total.device)
    expected = 0
    for i in range(24):
        length, factor = 1 + i % 2, 1 + i % 3
        expected += factor * length * i
        assert step({"x": torch.full((length,), float(i), device=device)}, factor).item() == expected


@needs_gpu
def test_replays_draw_what_eager_calls_would_without_running_python():
    calls = []

    def draw():
        calls.append(None)
        return torch.rand(100, device="cuda")

    step = Captured(draw, torch.device("cuda"))
    torch.manual_seed(0)
    got = [step().tolist() for _ in range(8)]
    assert len(calls) == 3
    torch.manual_seed(0)
    assert got == [draw().tolist() for _ in range(8)]


@needs_gpu
def test_a_step_that_waits_for_the_gpu_is_not_captured():
    total = torch.zeros((), device="cuda")
    step = Captured(lambda: total.add_(1).item(), total.device)
    with pytest.warns(UserWarning, match="a step waits for the GPU"):
        assert [step() for _ in range(5)] == [1, 2, 3, 4, 5]
