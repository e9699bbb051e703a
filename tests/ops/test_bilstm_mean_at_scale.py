"""Tables large enough for offsets past 2^31."""

import pytest
import torch

import hetkern
from tests.ops import bilstm_cases as cases
from tests.support import assert_near, huge, needs_gpu


@huge
@needs_gpu
@pytest.mark.parametrize("own_items", [False, True])
def test_past_2_to_the_31_elements(own_items):
    """Only the last rows get a gradient, so those rows alone give every expected value."""
    rows, slots, width = 4_300_000, 4, 128
    lstm = cases.make_lstm(width, 32, "cuda", torch.bfloat16)
    x = torch.randn(rows * slots, width, device="cuda", dtype=torch.bfloat16)
    assert x.numel() > 2**31
    table = torch.arange(rows * slots, device="cuda").view(rows, slots)
    grad = x.new_zeros(rows, 64)
    grad[-3:].normal_()
    inputs = (x.view(rows, slots, width).requires_grad_(), None) if own_items else (x.requires_grad_(), table)

    got = cases.results(hetkern.bilstm_mean, lstm, *inputs, grad)

    last = x.detach().view(rows, slots, width)[-3:].requires_grad_()
    want = cases.results(cases.reference, *cases.in_float64(lstm, last, None), grad[-3:])
    got |= {"out": got["out"][-3:], "x": got["x"].view(rows, slots, width)[-3:]}
    for name in want:
        assert_near(got[name], want[name], cases.TOLERANCE[x.dtype], name=name)
