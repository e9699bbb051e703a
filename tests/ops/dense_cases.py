"""What the tests of the dense ops share."""

import pytest
import torch

from tests.support import assert_near, device_of, usable

BACKENDS = usable("triton", "cpu", "torch")
each_backend = pytest.mark.parametrize("backend", BACKENDS)
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def leaves(tensors, backend, dtype=torch.float32):
    return [x.detach().to(device_of(backend), dtype).requires_grad_() for x in tensors]


def assert_matches(op, reference, tensors, backend, dtype=torch.float32, order=1):
    """Holds the outputs of `op` and their derivatives up to this order against the reference in float64."""
    inputs = leaves(tensors, backend, dtype)
    got = _derivatives(op, inputs, order)
    want = _derivatives(reference, [x.detach().cpu().double().requires_grad_() for x in inputs], order)
    for nth, (own, exact) in enumerate(zip(got, want, strict=True)):
        assert_near(own, exact, TOLERANCE[dtype], TOLERANCE[dtype] / 10, f"result {nth}")


def _derivatives(fn, inputs, order):
    generator = torch.Generator().manual_seed(1)
    results = last = list(fn(*inputs))
    for nth in range(1, order + 1):
        total = sum((x * torch.randn(x.shape, generator=generator).bfloat16().to(x)).sum() for x in last)
        last = torch.autograd.grad(total, inputs, create_graph=nth < order, materialize_grads=True)
        results = [*results, *last]
    return results
