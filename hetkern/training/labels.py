"""What a classifier learns from, and how its validation scores add up over batches and ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.hetero import HeteroGraph, Split
from hetkern.training.metrics import losses, predict

SEEDED_SPLIT = "seeded 60/20/20"


class Labels(NamedTuple):
    target: str  # the node type
    y: Tensor  # [nodes] or [nodes, classes]
    split_name: str
    split: Split

    def to(self, device: torch.device) -> "Labels":
        return self._replace(y=self.y.to(device), split=Split(*(ids.to(device) for ids in self.split)))

    def only(self, ids: Tensor) -> Tensor:
        """`y`, with -1 for every node but these."""
        return torch.full_like(self.y, -1).index_copy_(0, ids, self.y[ids])

    def describe(self) -> str:
        train, val, test = map(len, self.split)
        return f"{self.target}, split {self.split_name} ({train:,} train, {val:,} val, {test:,} test)"


def choose_labels(graph: HeteroGraph, target: str | None = None, split: str | None = None) -> Labels:
    """By default the one labelled type and the first split. A graph without splits gets one that never varies."""
    if not graph.y:
        raise ValueError("the graph has no labels to learn from; `hetkern train hetgnn` needs none")
    if target is None and len(graph.y) > 1:
        raise ValueError(f"several types have labels ({', '.join(map(repr, graph.y))}); choose one with --target")
    if (kind := graph.labelled_type if target is None else target) not in graph.y or kind is None:
        raise ValueError(f"--target must be a type with labels ({', '.join(map(repr, graph.y))}), got {target!r}")
    if not graph.labelled(kind).any():
        raise ValueError(f"no node of type {kind!r} has a label: all are -1")
    splits = graph.splits or {SEEDED_SPLIT: _seeded_split(graph.labelled(kind))}
    name = next(iter(splits)) if split is None else split
    if name not in splits:
        raise ValueError(f"there is no split {name!r}; the graph has {', '.join(map(repr, graph.splits)) or 'none'}")
    if not len(splits[name].train):
        raise ValueError(f"split {name!r} has no training nodes")
    return Labels(kind, graph.y[kind], name, splits[name])


def validation_sums(logits: Tensor, labels: Tensor) -> Tensor:
    """[4]: the numerator and denominator of the mean loss, then those of the accuracy."""
    loss, predicted = losses(logits, labels), predict(logits, labels.dim() == 2)
    ones = torch.ones_like(loss)
    if labels.dim() == 1:
        return torch.stack([loss, ones, predicted == labels, ones]).sum(1)
    return torch.stack([loss, ones, 2 * (predicted * labels).sum(1), (predicted + labels).sum(1)]).sum(1)


def validation_scores(sums: Tensor) -> dict[str, Tensor]:
    """The mean loss and the accuracy, which with several labels a node is the micro F1."""
    loss, accuracy = sums[::2] / sums[1::2].clamp(min=1)
    return {"loss": loss, "accuracy": accuracy}


def _seeded_split(labelled: Tensor) -> Split:
    ids = labelled.nonzero().flatten()
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    fifth = len(ids) // 5
    tested = max(fifth, int(len(ids) > 1))  # so that the smallest graphs get a score too
    test, val, train = ids.tensor_split([tested, tested + fifth])
    return Split(train.sort().values, val.sort().values, test.sort().values)
