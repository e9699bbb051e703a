"""Where benchmarks run, and where they find real graphs."""

import os
from pathlib import Path

import pytest
import torch

DEVICE = torch.device(os.environ.get("HETKERN_BENCH_DEVICE", "cuda" if torch.cuda.is_available() else "cpu"))
ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def data_path(name):
    """A file or folder among the real graphs. The benchmark is skipped without it."""
    path = Path(os.environ.get("HETKERN_DATA", ""), name)
    if not path.exists():
        pytest.skip(f"HETKERN_DATA does not hold {name}")
    return path
