"""An adjacency held as a table of neighbours, as a sampler gives it.

Such a graph lives for one step, so making it and its transpose must be cheap and must never wait for the GPU. The
host does not know its number of edges. So the rows that kernels read have unused places at their end, and whatever
needs the true number works it out on first use.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.handle import handle_of
from hetkern.graph.indexing import MAX_NODES, group_by, offsets
from hetkern.graph.layout import Layout
from hetkern.graph.rows import Rows

# With more destinations than this, one source can have so many edges that cutting its row is worth a wait.
_MANY_ROWS = 1 << 15


class TableLayout(Layout):
    """The layout of a `TableAdjacency`."""

    def __init__(self, table: Tensor, num_src: int, static: bool) -> None:
        self.table, self.static = table, static
        self.num_src, self.num_dst, self.device = num_src, table.shape[0], table.device
        self.bicliques = self.order = self.given_salts = None
        self.distinct, self.symmetric = True, False

    @cached_property
    def by_dst(self) -> Rows:  # type: ignore[override]
        # Each -1 is written to a spare place past the end, so that no shape depends on the number of edges.
        capacity, slots = self.table.numel(), torch.arange(self.table.shape[1], device=self.device)
        places = torch.where(self._present, self.indptr[:-1, None] + slots, capacity)
        indices = self.table.new_zeros(capacity + 1).index_put_((places,), self.table)
        return self._padded_rows(self.indptr, indices[:-1], uncut=True)

    @cached_property
    def by_src(self) -> Rows:
        indptr, order = group_by(torch.where(self._present, self.table, self.num_src).flatten(), self.num_src + 1)
        rows = order.div(self.table.shape[1], rounding_mode="trunc").int()
        return self._padded_rows(indptr[:-1], rows, uncut=self.static or self.num_dst <= _MANY_ROWS)

    @cached_property
    def indptr(self) -> Tensor:  # type: ignore[override]
        return offsets(self._present.sum(1))

    @cached_property
    def indices(self) -> Tensor:  # type: ignore[override]
        return self.by_dst.indices[: self.num_edges]

    @cached_property
    def num_edges(self) -> int:  # type: ignore[override]
        return int(self.indptr[-1])

    @cached_property
    def num_explicit(self) -> int:  # type: ignore[override]
        return self.num_edges

    @cached_property
    def _present(self) -> Tensor:
        return self.table >= 0

    @staticmethod
    def _padded_rows(indptr: Tensor, indices: Tensor, uncut: bool) -> Rows:
        rows = Rows(indptr, indices, None, indices.shape[0], indices.shape[0])
        if uncut:
            rows.walk = None
        return rows


class TableAdjacency(Adjacency):
    """Destination i's sources are row i of `table`. Nothing is checked here.

    As a pytree its one leaf is the table, so a captured step can take a new one at each replay.

    Args:
        table: contiguous int32 [num_dst, width]. A row holds distinct sources, then -1.
        num_src: the number of sources.
        static: never waits for the GPU in attention, even where that would be quicker.
    """

    layout: TableLayout

    def __init__(self, table: Tensor, num_src: int, static: bool = False) -> None:
        self.table, self.static, self.layout = table, static, TableLayout(table, num_src, static)
        self.num_src, self.num_dst, self.device = num_src, table.shape[0], table.device
        self.handle = handle_of(self.layout)

    @classmethod
    def block_diagonal(cls, adjacencies: Sequence[Adjacency]) -> Adjacency:
        tables = [each for each in adjacencies if isinstance(each, TableAdjacency)]
        alike = len(tables) == len(adjacencies) and len({(each.device, each.table.shape[1]) for each in tables}) == 1
        if not alike or sum(each.num_src for each in tables) > MAX_NODES:
            return Adjacency.block_diagonal(adjacencies)
        parts, num_src = [], 0
        for each in tables:
            parts.append(each.table.add(each.table >= 0, alpha=num_src) if num_src else each.table)
            num_src += each.num_src
        return cls(torch.cat(parts), num_src, any(each.static for each in tables))

    @property
    def num_edges(self) -> int:  # type: ignore[override]
        """Waits for the GPU."""
        return self.layout.num_edges

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Adjacency:
        table = self.table.to(device)
        return self if table is self.table else TableAdjacency(table, self.num_src, self.static)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return TableAdjacency, (self.table, self.num_src, self.static)


register_pytree_node(
    TableAdjacency,
    lambda adjacency: ([adjacency.table], (adjacency.num_src, adjacency.static)),
    lambda leaves, sizes: TableAdjacency(*leaves, *sizes),
)
