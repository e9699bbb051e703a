import torch

from hetkern.training.hetgnn import HetGNNOptions, HetGNNTask
from hetkern.training.loop import Trainer
from hetkern.training.task import Settings

SMALL = {"dim": 8, "walks": 1, "neighbours": 3}


def trainer_for(graph, world, settings=None, host_features=False, **options):
    torch.manual_seed(0)
    steps = {} if options.get("loss") == "labels" else {"steps": 3}
    options = HetGNNOptions(**SMALL | steps | {"batch_size": 6} | options)
    task = HetGNNTask(graph, world, options, host_features=host_features)
    return Trainer(task, settings or Settings(epochs=2), world)


def outcome_of(trainer):
    trainer.fit()
    with torch.no_grad():
        return trainer.task.finish()
