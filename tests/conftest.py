import contextlib
import importlib.util
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.interpreter import checked_interpreter

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis would mix in constants from whichever modules are loaded, so that examples changed with the tests' order.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def add_pictures():
    """Drawing takes longer than most runs here do, so it is off. Tests that want it put this function back."""
    from hetkern.training import job

    original = job.add_pictures
    with mock.patch.object(job, "add_pictures"):
        yield original


@pytest.fixture(scope="session", autouse=True)
def _checked_interpreter():
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton")
    with checked_interpreter() if interpreted else contextlib.nullcontext():
        yield


@pytest.fixture
def without_tf32(monkeypatch):
    """cuDNN, and so `bilstm_mean`, would otherwise round float32 to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real graphs. Tests that need it are skipped without it."""
    if "HETKERN_DATA" not in os.environ:
        pytest.skip("HETKERN_DATA is not set")
    return Path(os.environ["HETKERN_DATA"])
