"""What to train HAN on, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hetkern.graph.path import PathSpec
from hetkern.nn.han_options import HANOptions


@dataclass(frozen=True)
class Plan:
    """The defaults are the paper's: every neighbour of every node at each step.

    Attributes:
        metapaths: by default those that the graph makes plain.
        target, split: by default the labelled type and the first split.
        options: fields of `hetkern.nn.HANOptions`.
        instances: count each instance of a path as an edge.
        fanout: train on batches with at most this many neighbours on each path: one number, or one for each layer.
        batch_size: training nodes in a sampled batch, on each rank.
        inference: whether the final embeddings of a sampled run are "exact" or "sampled".
        backend: one of `hetkern.backends()`; by default the fastest.
    """

    metapaths: Sequence[PathSpec] = ()
    target: str | None = None
    split: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    instances: bool = False
    fanout: Sequence[int] = ()
    batch_size: int | None = None
    inference: str = "exact"
    backend: str | None = None

    def __post_init__(self) -> None:
        HANOptions(**self.options)  # refuses wrong ones before any data is read
        if self.inference not in ("exact", "sampled"):
            raise ValueError(f"inference must be 'exact' or 'sampled', got {self.inference!r}")
        if not self.fanout and (self.batch_size is not None or self.inference == "sampled"):
            raise ValueError("--batch-size and --inference sampled are for sampled training; add --fanout, such as 20")
        if self.fanout and self.instances:
            raise ValueError("--fanout samples distinct neighbours, so it cannot go with --instances")
