"""Where benchmarks run, where they find real graphs, and the step that they time."""

import os
from pathlib import Path

import pytest
import torch

from hetkern.training.capture import Captured
from hetkern.training.world import World, choose_device

DEVICE = torch.device(os.environ.get("HETKERN_BENCH_DEVICE", "cuda" if torch.cuda.is_available() else "cpu"))
WORLD = World(choose_device(str(DEVICE)))
ON_GPU = DEVICE.type == "cuda"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def data_path(name):
    """A file or folder among the real graphs. The benchmark is skipped without it."""
    path = Path(os.environ.get("HETKERN_DATA", ""), name)
    if not path.exists():
        pytest.skip(f"HETKERN_DATA does not hold {name}")
    return path


def training_step(loss, optimiser):
    def step(*batch):
        optimiser.zero_grad()
        loss(*batch).backward()
        optimiser.step()

    return step


def replayed(step):
    captured = Captured(step, DEVICE)
    for _ in range(captured.warmup + 1):
        captured()
    return captured
