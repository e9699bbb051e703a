"""A long run holds no more than a short one."""

import dataclasses
import gc
import mmap
from pathlib import Path

import pytest
import torch

from hetkern.training.han import Plan, han_task
from hetkern.training.hetgnn import HetGNNOptions, HetGNNTask
from hetkern.training.loop import Trainer
from hetkern.training.task import Settings
from hetkern.training.world import World, choose_device
from tests.support import needs_gpu
from tests.training.tasks import PATHS, small_graph

TASKS = {
    "han": lambda world: han_task(small_graph(), world, Plan(PATHS[:3])),
    "sampled han": lambda world: han_task(small_graph(), world, Plan(PATHS[:3], fanout=[3], batch_size=2)),
    "hetgnn": lambda world: HetGNNTask(small_graph(), world, HetGNNOptions(dim=8, walks=1, steps=100, batch_size=6)),
}


def mib_after(trainer, epochs):
    """On the GPU as tensors, on the GPU as torch's pool, and on the host."""
    trainer.settings = dataclasses.replace(trainer.settings, epochs=epochs, patience=epochs)
    trainer.fit()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return torch.tensor([torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), resident]) / 2**20


@needs_gpu
@pytest.mark.parametrize("name", TASKS)
def test_memory_does_not_grow_over_10000_steps(name):
    world = World(choose_device("cuda"))
    trainer = Trainer(TASKS[name](world), Settings(), world)
    steps = sum(1 for _ in trainer.task.batches(0, 0))
    before = mib_after(trainer, 10)
    growth = mib_after(trainer, 11 + 10_000 // steps) - before
    assert (growth <= torch.tensor([0.1, 4, 32])).all(), growth
