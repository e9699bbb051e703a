"""What a model gives the training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn


@dataclass(frozen=True)
class Settings:
    """How the loop runs.

    Attributes:
        epochs: the most passes over the task's batches.
        lr, weight_decay: of Adam.
        patience: stop after this many epochs in which neither validation loss nor accuracy was at its best.
        cuda_graphs: replay the steps of a static task from a CUDA graph.
        checkpoint_seconds: the time between checkpoints.
    """

    epochs: int = 200
    lr: float = 0.005
    weight_decay: float = 0.001
    patience: int = 100
    seed: int = 0
    cuda_graphs: bool = True
    checkpoint_seconds: float = 30.0

    def __post_init__(self) -> None:
        least = {"epochs": 1, "lr": 0, "weight_decay": 0, "patience": 1, "seed": 0, "checkpoint_seconds": 0}
        for name, bound in least.items():
            if not bound <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and at least {bound}, got {getattr(self, name)}")
        if self.seed >= 2**62:
            raise ValueError(f"seed must be below 2^62, got {self.seed}")


class Outcome(NamedTuple):
    metrics: dict[str, Any]  # JSON values
    embeddings: dict[str, Tensor]  # [nodes, width] by node type
    extras: Mapping[str, Tensor] = {}  # what else the model needs on new data, beside its weights


class Task(ABC):
    """A model, its data and its loss. Under torchrun every rank has one, and makes the same calls on it.

    Attributes:
        name: the kind of model, as the command spells it.
        model: holds every parameter, on the device.
        config: JSON values from which the model can be built again. A run resumes only with the same ones.
        facts: what to tell the user before training, such as {"backend": "triton"}.
        static: whether `loss` can be captured in a CUDA graph (see `Captured`).
        static_validation: the same of `validate`.
        report: where set, takes a line on how a long `finish` is going.
    """

    name: str
    model: nn.Module
    config: dict[str, Any]
    facts: dict[str, str]
    static: bool = False
    static_validation: bool = False
    report: Callable[[str], None] | None = None

    def batches(self, epoch: int, start: int) -> Iterable[Any]:
        """This rank's batches from step `start` on, decided by the seed, epoch and rank. Ranks may differ in number."""
        return [()][start:]

    def size(self, batch: Any) -> int:
        """The number of examples that `loss` averages over: this batch's weight among the ranks'."""
        return 1

    @abstractmethod
    def loss(self, batch: Any) -> Tensor:
        """The mean loss of a batch. The model is in training mode."""

    def validate(self) -> dict[str, Tensor]:
        """Scalars on the device, the same on every rank, in evaluation mode and without gradients.

        Early stopping watches "loss" and "accuracy". With neither, the last weights are kept.
        """
        return {}

    @abstractmethod
    def finish(self) -> Outcome:
        """Evaluates the kept weights, in evaluation mode and without gradients. Rank 0's outcome is saved."""
