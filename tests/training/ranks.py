"""What each rank of test_distributed.py runs: every case in one process, since a process takes seconds to start."""

import dataclasses
import os
import sys

import torch

from hetkern.data import synthetic
from hetkern.training.checkpoint import Checkpoint
from hetkern.training.han import Plan, han_task
from hetkern.training.loop import Trainer
from hetkern.training.task import Settings
from hetkern.training.world import join
from tests.training.tasks import PATHS, Regression, assert_same_bits, small_graph

TOTAL_BATCH = 6  # 17 training nodes leave a shorter last batch
VENUE_PATHS = [*PATHS, "paper-venue", "venue-paper"]  # of three ranks, one has no venue and one no training node


def han_cases(world):
    exact = {"dropout": 0.0, "layers": 2}
    sampled = {"fanout": [3], "batch_size": TOTAL_BATCH // world.size}
    yield "split", small_graph(sparse=True), Plan(VENUE_PATHS, options=exact)
    yield "split multi-label", small_graph(multilabel=True), Plan(PATHS[:2], options={"dropout": 0.0}, instances=True)
    # Each batch has its own semantic mean, so ranks equal one process only with weights for each node.
    by_node = exact | {"semantic_attention": "node"}
    yield "sampled", small_graph(), Plan(VENUE_PATHS, options=by_node, **sampled)
    one_left = dataclasses.replace(small_graph(), splits={"s": (torch.arange(7), [10], [11])})
    yield "sampled, empty batches", one_left, Plan(PATHS, options=by_node, inference="sampled", **sampled)


def results(world):
    found = {}
    for name, graph, plan in han_cases(world):
        torch.manual_seed(0)
        trainer = Trainer(han_task(graph, world, plan), Settings(epochs=3), world)
        trainer.fit()
        with torch.no_grad():
            found[name] = trainer.history, trainer.task.finish().embeddings["paper"]
    # The ranks' batches hold 200 nodes, 50, and for a third rank there is none.
    torch.manual_seed(0)
    task = Regression(synthetic.academic(), world, batch_size=250 if world.size == 1 else 200, dropout=0.0)
    trainer = Trainer(task, Settings(epochs=3), world)
    trainer.fit()
    found["uneven"] = trainer.history, task.model(task.x).detach()
    return found


def check_resuming(world):
    def make():
        torch.manual_seed(0)
        task = han_task(small_graph(), world, Plan(PATHS[:2], fanout=[3], batch_size=3))
        torch.manual_seed(world.rank)
        return Trainer(task, Settings(epochs=2, checkpoint_seconds=0), world)

    unbroken, saved = make(), []
    unbroken.fit(save=lambda checkpoint: saved.append(checkpoint.encode()))
    resumed = make()
    resumed.restore(Checkpoint.decode(world.broadcast(saved[0]), "saved"))
    resumed.fit()
    assert resumed.history == unbroken.history
    assert_same_bits(resumed.task.model.state_dict(), unbroken.task.model.state_dict())


if __name__ == "__main__":
    with join(sys.argv[1]) as world:
        found = results(world)
        check_resuming(world)
        if world.rank == 0:
            torch.save(found, sys.argv[2])
        world.tally(0)
        if world.rank == 1:
            os._exit(9)
        results(world)
