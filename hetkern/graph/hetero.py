"""A graph with several types of node and edge."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hetkern.graph import fields
from hetkern.graph.adjacency import Adjacency
from hetkern.graph.metapath import Ids, metapath
from hetkern.graph.path import PathSpec

Relation = tuple[str, str, str]


class Split(NamedTuple):
    """Node ids of the labelled type."""

    train: Tensor
    val: Tensor
    test: Tensor


@dataclass(init=False, eq=False, repr=False)
class HeteroGraph:
    """Typed nodes, the relations between them, and what is known of each node.

    The fields may be given as tensors, arrays or lists, features as SciPy matrices too, a relation as a sparse
    [sources, destinations] matrix, and splits as masks. They are checked and converted once, so make a changed graph
    with `dataclasses.replace`.

    Attributes:
        num_nodes: the node count of each type. Ids start at 0 within a type.
        edges: for each (source type, name, destination type), int64 [2, edges] with sources in row 0. A relation is
            a set: its pairs are sorted by source and then destination, and each is kept once. Reverse relations
            are not stored.
        x: float32 features [nodes, width], dense or sparse CSR, of the types that have them. A dense tensor
            of half precision stays as it is.
        y: int64 labels, either [nodes] classes or [nodes, classes] of 0 and 1. Unlabelled nodes hold -1.
        splits: named train, validation and test sets: disjoint, and of labelled nodes.
        ids: the user's own name of each node, as an array of `str` objects, for the types that have them.
        classes: the user's own name of each class, for the labelled types that have them.
        encoders: what a reader fitted to the data, as plain JSON values. `hetkern.load(path, encoders=...)` reads new
            data into the same feature columns and classes.
    """

    num_nodes: dict[str, int]
    edges: dict[Relation, Tensor]
    x: dict[str, Tensor]
    y: dict[str, Tensor]
    splits: dict[str, Split]
    ids: dict[str, np.ndarray]
    classes: dict[str, list[str]]
    encoders: dict[str, Any]

    def __init__(
        self,
        num_nodes: Mapping[str, int],
        edges: Mapping[Relation, Any],
        x: Mapping[str, Any] | None = None,
        y: Mapping[str, Any] | None = None,
        splits: Mapping[str, Sequence[Any]] | None = None,
        ids: Mapping[str, Iterable[Any]] | None = None,
        classes: Mapping[str, Iterable[Any]] | None = None,
        encoders: Mapping[str, Any] | None = None,
    ) -> None:
        x, y, splits, ids, classes = x or {}, y or {}, splits or {}, ids or {}, classes or {}
        self.num_nodes = {kind: fields.node_count(kind, count) for kind, count in num_nodes.items()}
        self.edges = {relation: self._checked_edges(relation, pairs) for relation, pairs in edges.items()}
        self.ids = {kind: self._checked_ids(kind, names) for kind, names in ids.items()}
        self.x = {kind: fields.features(f"x[{kind!r}]", rows, self._count("x", kind)) for kind, rows in x.items()}
        self.classes = {kind: fields.distinct_names(f"classes[{kind!r}]", names) for kind, names in classes.items()}
        self.y = {
            kind: fields.labels(f"y[{kind!r}]", labels, self._count("y", kind), self.classes.get(kind))
            for kind, labels in y.items()
        }
        self.splits = {name: self._checked_split(name, split) for name, split in splits.items()}
        self.encoders = dict(encoders or {})
        self._move(self.device)

    @property
    def device(self) -> torch.device:
        """Where every tensor of the graph is."""
        tensors = (*self.edges.values(), *self.x.values(), *self.y.values())
        return tensors[0].device if tensors else torch.device("cpu")

    @property
    def labelled_type(self) -> str | None:
        """The type that has labels, to which the splits refer. None if no type has them, or several do."""
        return next(iter(self.y)) if len(self.y) == 1 else None

    def labelled(self, kind: str) -> Tensor:
        """bool [nodes]: which nodes of a type in `y` have a label."""
        y = self.y[kind]
        return (y if y.dim() == 1 else y[:, 0]) >= 0

    def class_names(self, kind: str) -> list[str]:
        """The name of each class of a type in `y`: the user's own, or else "0", "1" and so on."""
        if kind in self.classes:
            return self.classes[kind]
        y = self.y[kind]
        return [str(i) for i in range(y.shape[1] if y.dim() == 2 else int(y.max()) + 1 if len(y) else 0)]

    def node_names(self, kind: str) -> np.ndarray:
        """The name of each node of a type: the user's own, or else "0", "1" and so on."""
        if kind in self.ids:
            return self.ids[kind]
        return np.array(list(map(str, range(self._count("node_names", kind)))), dtype=object)

    def metapath(
        self, path: PathSpec, self_loops: bool = False, *, instances: bool = False, rows: Ids | None = None
    ) -> Adjacency:
        """The distinct pairs of nodes that a meta-path joins. The path's last type gathers from its first.

        Args:
            path: such as "paper-author-paper", "paper/written_by/author/~written_by/paper" or a list of hops.
            self_loops: where both ends have one type, joins to itself each node that the path does not.
            instances: gives a pair one edge for each way that the path joins it.
            rows: builds only these destinations, numbered 0, 1, ... in the order given.

        Raises:
            MetapathTooLargeError: a MemoryError, raised before the edges are allocated.
        """
        return metapath(self, path, self_loops, instances=instances, rows=rows)

    def to(self, device: torch.device | str | int) -> "HeteroGraph":
        """This graph on a device. Tensors that are there already are shared."""
        moved = copy.copy(self)
        moved._move(device)
        return moved

    def save(self, path: str | os.PathLike[str], compress: bool = True) -> None:
        """Writes an .npz file that `hetkern.load` reads. The file appears whole or not at all.

        The features of an uncompressed file can stay on disk: see `mmap` in `hetkern.load`.
        """
        from hetkern.data.npz import write_npz

        write_npz(self, path, compress)

    def to_pyg(self, split: str | None = None, reverse: bool = False) -> Any:
        """This graph as PyG's `HeteroData`; see `hetkern.pyg.to_hetero_data`."""
        from hetkern.pyg import to_hetero_data

        return to_hetero_data(self, split, reverse)

    @staticmethod
    def from_pyg(data: Any) -> "HeteroGraph":
        """The graph of PyG's `HeteroData`; see `hetkern.pyg.from_hetero_data`."""
        from hetkern.pyg import from_hetero_data

        return from_hetero_data(data)

    def __repr__(self) -> str:
        lines = []
        for kind, count in self.num_nodes.items():
            line = f"{kind}: {count:,} nodes"
            if kind in self.x:
                line += f", {self.x[kind].shape[1]:,} {'sparse ' if self.x[kind].is_sparse_csr else ''}features"
            if kind in self.y:
                line += f", {int(self.labelled(kind).sum()):,} labelled, {len(self.class_names(kind)):,} classes"
                line += " (multi-label)" if self.y[kind].dim() == 2 else ""
            lines.append(line)
        lines += [f"{'/'.join(relation)}: {edges.shape[1]:,} edges" for relation, edges in self.edges.items()]
        for name, (train, val, test) in self.splits.items():
            lines.append(f"split {name}: {len(train):,} train, {len(val):,} val, {len(test):,} test")
        return "\n  ".join([f"HeteroGraph on {self.device}", *lines])

    def _move(self, device: torch.device | str | int) -> None:
        self.edges = {relation: edges.to(device) for relation, edges in self.edges.items()}
        self.x = {kind: x.to(device) for kind, x in self.x.items()}
        self.y = {kind: y.to(device) for kind, y in self.y.items()}
        self.splits = {name: Split(*(part.to(device) for part in split)) for name, split in self.splits.items()}

    def _count(self, what: str, kind: str) -> int:
        fields.check_type(what, kind, self.num_nodes)
        return self.num_nodes[kind]

    def _checked_edges(self, relation: Relation, edges: Any) -> Tensor:
        if not isinstance(relation, tuple) or len(relation) != 3:
            raise TypeError(f"a key of edges must be (source type, name, destination type), got {relation!r}")
        src, name, dst = relation
        fields.check_name("a relation", name)
        what = f"relation {src}/{name}/{dst}"
        return fields.edge_set(what, edges, self._count(what, src), self._count(what, dst))

    def _checked_ids(self, kind: str, ids: Any) -> np.ndarray:
        names = fields.distinct_names(f"ids[{kind!r}]", ids)
        if len(names) != self._count("ids", kind):
            raise ValueError(f"ids[{kind!r}] must name {self.num_nodes[kind]} nodes, got {len(names)} names")
        return np.array(names, dtype=object)

    def _checked_split(self, name: str, split: Any) -> Split:
        fields.check_name("a split", name)
        if self.labelled_type is None:
            raise ValueError(f"a graph with splits must have labels for one node type, got them for {list(self.y)}")
        return Split(*fields.split_parts(f"splits[{name!r}]", split, self.labelled(self.labelled_type)))
