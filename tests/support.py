"""What the tests of every op share."""

import os

import pytest
import torch

import hetkern
from hetkern.backend import interpreting

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
huge = pytest.mark.skipif(os.environ.get("HETKERN_HUGE_TESTS") != "1", reason="needs 70 GiB and HETKERN_HUGE_TESTS=1")


def usable(*names):
    """Those of the named backends that run here; all of them if none is named."""
    return [name for name in hetkern.backends() if not names or name in names]


def device_of(backend):
    return "cpu" if backend in ("cpu", None) or interpreting() else DEVICES[-1]


def with_gradients(fn, inputs, grad):
    """The output of fn(*inputs), then the gradient of each input."""
    out = fn(*inputs)
    return out, *torch.autograd.grad(out, inputs, grad.to(out))


def assert_near(got, want, relative, absolute=0.0, name=""):
    """Bounds the norm of the error by the reference's norm, plus `absolute` for each element."""
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape, f"{name}: shape {tuple(got.shape)}, expected {tuple(want.shape)}"
    error, bound = (got - want).norm(), relative * want.norm() + absolute * want.numel() ** 0.5
    assert error <= bound, f"{name}: error {error:.3g} is over {bound:.3g} (norm {want.norm():.3g})"
