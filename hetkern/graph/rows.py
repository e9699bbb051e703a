"""A graph seen from one side, as the kernels read it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.indexing import group_by, offsets, owners
from hetkern.graph.schedule import Ranges, Schedule, Tiles, plan


class Shared(NamedTuple):
    """The bicliques from one side. An entry is one row's membership of one biclique (a block)."""

    ptr: Tensor  # int64 [blocks + 1]: block b's columns are indices[ptr[b]:ptr[b + 1]], after the explicit edges
    row_ptr: Tensor  # int64 [blocks + 1]: block b's entries are row_ptr[b]:row_ptr[b + 1]
    row: Tensor  # int32 [entries]
    block: Tensor  # int32 [entries]
    salts: Tensor | None  # int32 [entries], added to the salt of each of the block's columns
    member_ptr: Tensor  # int64 [rows + 1]: row r's entries are members[member_ptr[r]:member_ptr[r + 1]]
    members: Tensor  # int32 [entries]

    @staticmethod
    def of(ptr: Tensor, row_ptr: Tensor, row: Tensor, salts: Tensor | None, num_rows: int) -> "Shared":
        return Shared(ptr, row_ptr, row, owners(row_ptr, len(row)), salts, *group_by(row, num_rows))


@dataclass(eq=False)
class Rows:
    """Each row's neighbours: its own range of `indices`, then the range of every biclique that it is in.

    Rows are destinations in the forward pass and sources in the backward pass.
    """

    indptr: Tensor  # int64 [rows + 1]
    indices: Tensor  # int32: the explicit edges' columns, then the bicliques' columns
    shared: Shared | None
    num_explicit: int
    num_edges: int

    @property
    def num_rows(self) -> int:
        return self.indptr.shape[0] - 1

    @cached_property
    def ranges(self) -> Ranges:
        """Every row's ranges, row after row. A row's own range comes first, even when empty."""
        rows = torch.arange(self.num_rows, dtype=torch.int32, device=self.indptr.device)
        start, length, shared = self.indptr[:-1], self.indptr.diff(), self.shared
        if shared is None:
            return Ranges(rows, start, length, None, None)
        row = torch.cat([rows, shared.row])
        order = group_by(row, self.num_rows)[1]
        start = torch.cat([start, shared.ptr[shared.block]])
        length = torch.cat([length, shared.ptr.diff()[shared.block]])
        salt = None if shared.salts is None else torch.cat([torch.zeros_like(rows), shared.salts])[order]
        return Ranges(row[order], start[order], length[order], salt, order - self.num_rows)

    @cached_property
    def range_ptr(self) -> Tensor:
        """The number of edges before each range."""
        return self.indptr if self.shared is None else offsets(self.ranges.length)

    def edges(self, first: int, last: int) -> tuple[Tensor, Tensor]:
        """For the edges first:last, counted row after row: the range of each and its place in `indices`."""
        edge = torch.arange(first, last, device=self.indptr.device)
        within = torch.searchsorted(self.range_ptr, edge, right=True) - 1
        if self.shared is None:
            return within, edge
        return within, edge.sub_(self.range_ptr[within]).add_(self.ranges.start[within])

    def degrees(self) -> Tensor:
        own = self.indptr.diff()
        if self.shared is None:
            return own
        return own.index_add_(0, self.shared.row, self.shared.ptr.diff()[self.shared.block])

    @cached_property
    def walk(self) -> Schedule | None:
        """The GPU's work when it visits every edge; None where rows serve as they are."""
        if self.shared is None:
            longest = int(self.indptr.diff().max()) if self.num_edges > _SHORT_ROW else 0
            even = longest <= 32 or longest * self.num_rows <= 2 * self.num_edges
            if longest <= _SHORT_ROW and (even or self.num_edges <= _SMALL_GRAPH):
                return None
        return plan(self.ranges, self.num_rows, self.num_edges, scan=False)

    @cached_property
    def scan(self) -> Schedule:
        """The GPU's work when it scans the bicliques and visits the explicit edges."""
        return plan(self.ranges, self.num_rows, self.num_explicit, scan=True)

    @cached_property
    def tiles(self) -> Tiles:
        assert self.shared is not None
        return Tiles(self.indices[self.num_explicit :].clone(), self.shared.ptr.diff())


# Below these sizes, making a schedule costs more than it saves in many steps, and sampled graphs live for one.
_SMALL_GRAPH = 1 << 20
_SHORT_ROW = 512
