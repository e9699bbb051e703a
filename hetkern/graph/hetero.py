"""A graph with several types of node and edge."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

Relation = tuple[str, str, str]


class Split(NamedTuple):
    """Node ids of the labelled type."""

    train: Tensor
    val: Tensor
    test: Tensor


@dataclass(eq=False)
class HeteroGraph:
    """Typed nodes, the relations between them, and what is known of each node.

    Attributes:
        num_nodes: the node count of each type. Ids start at 0 within a type.
        edges: for each (source type, name, destination type), int64 [2, edges] with sources in row 0. Reverse
            relations are not stored.
        x: float32 features [nodes, width], dense or sparse CSR, of the types that have them.
        y: int64 labels, either [nodes] classes or [nodes, classes] of 0 and 1. Unlabelled nodes hold -1.
        splits: named train, validation and test sets.
        ids: the user's own name of each node, for the types that have them.
        classes: the user's own name of each class, for the labelled types that have them.
    """

    num_nodes: dict[str, int]
    edges: dict[Relation, Tensor]
    x: dict[str, Tensor] = field(default_factory=dict)
    y: dict[str, Tensor] = field(default_factory=dict)
    splits: dict[str, Split] = field(default_factory=dict)
    ids: dict[str, np.ndarray] = field(default_factory=dict)
    classes: dict[str, list[str]] = field(default_factory=dict)
