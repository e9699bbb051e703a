"""What `predict`, `embed` and `explain` need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.hetero import HeteroGraph
from hetkern.training.run import Run

Report = Callable[[str], None] | None


class Part(NamedTuple):
    """A meta-path or a node type, as one node's embedding drew on it."""

    name: str
    weight: float
    kind: str  # the type of the neighbours
    neighbours: Tensor  # their rows, the most important first
    shares: Tensor | None  # each one's share of the part, where the model weighs them one by one


class Applied(ABC):
    """A run's model on a graph. What it returns is in host memory."""

    def __init__(self, run: Run, graph: HeteroGraph, device: torch.device, report: Report = None) -> None:
        self.run, self.graph, self.device, self.report = run, graph, device, report

    @abstractmethod
    def embed(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        """[nodes, width] of each of these types."""

    @abstractmethod
    def explain(self, kind: str, row: int) -> tuple[Tensor, list[Part]]:
        """One node's embedding [1, width], and what it is made of."""
