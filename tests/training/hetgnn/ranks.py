"""What each rank of test_task.py's job runs."""

import dataclasses
import sys
import weakref

import torch

from hetkern.training.world import join
from tests.training.hetgnn.support import outcome_of, trainer_for
from tests.training.tasks import small_graph


def results(world):
    # In the last step of "labels" two ranks have no node at all, so no type either.
    one_left = dataclasses.replace(small_graph(), splits={"s": (torch.arange(7), [10, 12], [11])})
    found = {}
    for loss, graph in ("walks", small_graph()), ("labels", one_left):
        trainer = trainer_for(graph, world, loss=loss, batch_size=6 // world.size)
        found[loss] = outcome_of(trainer).embeddings, trainer.history
    return found


if __name__ == "__main__":
    with join(sys.argv[1]) as world:
        found, group = results(world), weakref.ref(torch.distributed.group.WORLD)
        if world.rank == 0:
            torch.save(found, sys.argv[2])
    assert group() is None, "the group's threads may abort the process as it exits"
