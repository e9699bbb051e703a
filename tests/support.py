"""What the tests of every op share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hetkern
from hetkern.backend import interpreting

ROOT = Path(__file__).parent.parent
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
huge = pytest.mark.skipif(os.environ.get("HETKERN_HUGE_TESTS") != "1", reason="needs 70 GiB and HETKERN_HUGE_TESTS=1")


def usable(*names):
    """Those of the named backends that run here; all of them if none is named."""
    return [name for name in hetkern.backends() if not names or name in names]


def device_of(backend):
    return "cpu" if backend in ("cpu", None) or interpreting() else DEVICES[-1]


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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


def run_python(*arguments, fails=False, cwd=ROOT, timeout=None, **environment):
    """Runs Python in a new process, and returns its stdout and stderr. A variable given as None is unset."""
    environment = {key: value for key, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=environment, timeout=timeout, capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout, done.stderr
