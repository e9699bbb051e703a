"""A small task that uses every part of the loop, and a small graph that uses every part of HAN."""

import torch
from torch import nn

from hetkern import HeteroGraph
from hetkern.training.metrics import classifier_scores, losses
from hetkern.training.task import Outcome, Task


class Regression(Task):
    name = "regression"
    static = static_validation = True

    def __init__(self, graph, world, batch_size=100, dropout=0.5):
        self.world, self.batch_size = world, batch_size
        self.x, self.y = graph.x["paper"][:350].to(world.device), graph.y["paper"][:350].to(world.device)
        self.model = nn.Sequential(nn.Dropout(dropout), nn.Linear(self.x.shape[1], 4)).to(world.device)
        self.config, self.facts = {"batch_size": batch_size}, {}

    def batches(self, epoch, start):
        order = torch.randperm(250, generator=torch.Generator().manual_seed(epoch)).to(self.world.device)
        return order.split(self.batch_size)[self.world.rank :: self.world.size][start:]

    def size(self, batch):
        return len(batch)

    def loss(self, batch):
        return losses(self.model(self.x[batch]), self.y[batch]).mean()

    def validate(self):
        logits, labels = self.model(self.x[250:]), self.y[250:]
        return {"loss": losses(logits, labels).mean(), "accuracy": (logits.argmax(1) == labels).float().mean()}

    def finish(self):
        logits = self.model(self.x)
        return Outcome({"test": classifier_scores(logits[250:], self.y[250:])}, {"paper": logits})


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert torch.equal(got[name].cpu(), want[name].cpu()), name


PATHS = ["paper-author-paper", "paper-venue-paper", "author-paper", "paper-author"]


def small_graph(seed=0, sparse=False, multilabel=False):
    """Papers with features and labels, featureless authors, and venues. The last third are not for training."""
    generator = torch.Generator().manual_seed(seed)

    def draw(bound, *shape):
        return torch.randint(bound, shape, generator=generator)

    x = torch.randn(41, 6, generator=generator).relu()
    edges = {
        ("author", "writes", "paper"): torch.stack([draw(20, 60), draw(41, 60)]),
        ("paper", "in", "venue"): torch.stack([torch.arange(40), draw(2, 40)]),
    }
    return HeteroGraph(
        {"paper": 41, "author": 20, "venue": 2},
        edges,
        x={"paper": x.to_sparse_csr() if sparse else x},
        y={"paper": draw(2, 41, 3) if multilabel else draw(3, 41)},
        splits={"given": (torch.arange(5, 22), [0, 1, 2, 25, 40], torch.arange(26, 40))},
    )
