"""What an `Adjacency` stores, and what is derived from that on first use."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hetkern.graph.indexing import group_by, offsets, owners, spans, take_spans, transpose
from hetkern.graph.memory import MetapathTooLargeError, available_bytes, in_bytes
from hetkern.graph.rows import Rows, Shared

# Edges held at once, at some 50 bytes each, when a whole graph's are listed.
EDGE_CHUNK = 1 << 22
PICKLE_VERSION = 1


class Bicliques(NamedTuple):
    """Block b joins each of src[src_ptr[b]:src_ptr[b + 1]] to each of dst[dst_ptr[b]:dst_ptr[b + 1]].

    The pointers are int64 and start at 0, the ids are int32, and neither side of a block is empty.
    """

    src_ptr: Tensor
    src: Tensor
    dst_ptr: Tensor
    dst: Tensor


class Sided(NamedTuple):
    """A value for each place of `indices`, on each side."""

    by_dst: Tensor
    by_src: Tensor


class Edges(NamedTuple):
    """Some edges, listed one by one."""

    src: Tensor  # int32
    dst: Tensor  # int32
    salt: Tensor | None  # int32
    place: Tensor | slice  # where they stand in the order of `Adjacency.edge_index`


class Layout:
    """Explicit edges in CSR form, with a row for each destination, plus bicliques. Nothing is checked here.

    Args:
        num_src: the number of sources.
        indptr: int64 [num_dst + 1].
        indices: int32 sources, in any order within a row.
        bicliques: more edges, or None.
        order: each explicit edge's place in the caller's edge order, where that is not CSR's.
        distinct: a promise that no pair is held twice.
        symmetric: a promise that the explicit edges are distinct and equal to their transpose.
        given_salts: int32 values that tell parallel explicit edges apart, in place of their ranks.
    """

    def __init__(
        self,
        num_src: int,
        indptr: Tensor,
        indices: Tensor,
        bicliques: Bicliques | None = None,
        order: Tensor | None = None,
        distinct: bool = False,
        symmetric: bool = False,
        given_salts: Tensor | None = None,
    ) -> None:
        self.num_src, self.num_dst, self.device = num_src, indptr.shape[0] - 1, indptr.device
        self.num_explicit = self.num_edges = indices.shape[0]
        self.order, self.distinct, self.symmetric, self.given_salts = order, distinct, symmetric, given_salts
        self.bicliques = None
        if bicliques is not None and len(bicliques.src):
            self.bicliques = bicliques
            self.num_edges += int((bicliques.src_ptr.diff() * bicliques.dst_ptr.diff()).sum())
        self.by_dst = self._rows(indptr, indices, by_dst=True)
        self.indptr, self.indices = indptr, self.by_dst.indices[: self.num_explicit]

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return unpickled, (PICKLE_VERSION, *self._arguments())

    def to(self, device: torch.device) -> "Layout":
        def moved(value: Any) -> Any:
            if isinstance(value, Bicliques):
                return Bicliques(*map(moved, value))
            return value.to(device) if isinstance(value, Tensor) else value

        return Layout(*map(moved, self._arguments()))

    @cached_property
    def by_src(self) -> Rows:
        """The transpose. Parallel edges stand side by side in it, in the order that they have in `by_dst`."""
        if self.symmetric:
            if self.bicliques is None:
                return self.by_dst
            return self._rows(self.indptr, self.indices, by_dst=False)
        return self._rows(*transpose(self.indptr, self.indices, self.num_src), by_dst=False)

    @cached_property
    def edge_ids(self) -> Sided:
        """int64: each edge's place in the caller's order. For a layout without bicliques."""
        ids = torch.arange(self.num_explicit, device=self.device) if self.order is None else self.order.long()
        if not self.symmetric:
            return Sided(ids, ids[self._transposition()])
        # `by_src` is `by_dst` here, whose rows are in no particular order: pair up (a, b) with (b, a).
        pairs, mirrored = self._transposition(), torch.empty_like(ids)
        by_pair = pairs[group_by(owners(self.indptr, self.num_explicit)[pairs], self.num_dst)[1]]
        mirrored[by_pair] = ids[pairs]
        return Sided(ids, mirrored)

    @cached_property
    def salts(self) -> Sided | None:
        """What the dropout hash adds to tell parallel edges apart; None where no pair is held twice."""
        if self.distinct:
            return None
        explicit = self._explicit_salts()
        if self.bicliques is None:
            return explicit
        zeros = torch.zeros_like(self.indices)
        by_dst, by_src = explicit or (zeros, zeros)
        src_salts, dst_salts = _entry_salts(self.bicliques)
        return Sided(torch.cat([by_dst, src_salts]), torch.cat([by_src, dst_salts]))

    def edges(self, salted: bool = False, chunk: int = EDGE_CHUNK) -> Iterator[Edges]:
        """Every edge, destination after destination, a chunk at a time."""
        rows, salts = self.by_dst, self.salts if salted else None
        for first in range(0, self.num_edges, chunk):
            last = min(first + chunk, self.num_edges)
            within, at = rows.edges(first, last)
            salt = None if salts is None else salts.by_dst[at]
            if salt is not None and rows.ranges.salt is not None:
                salt += rows.ranges.salt[within]
            place = slice(first, last) if self.order is None else self.order[first:last]
            yield Edges(rows.indices[at], rows.ranges.row[within], salt, place)

    def check_room(self, bytes_per_edge: int) -> None:
        """Refuses to hold this much for each edge where it would not fit. The system would kill the process instead."""
        needed = self.num_edges * bytes_per_edge
        if needed > 1 << 28 and needed > (free := available_bytes(self.device)):
            raise MetapathTooLargeError(
                f"listing {self.num_edges:,} edges one by one needs {in_bytes(needed)}, but {in_bytes(free)} is free "
                f"on {self.device}; take some destinations at a time with Adjacency.select(rows)"
            )

    def edge_index(self) -> Tensor:
        self.check_room(16)
        edge_index = self.indptr.new_empty(2, self.num_edges)
        for edges in self.edges():
            edge_index[:, edges.place] = torch.stack([edges.src, edges.dst]).long()
        return edge_index

    def expanded(self) -> "Layout":
        """The same edges, with the same dropout masks, all explicit."""
        if self.bicliques is None:
            return self
        self.check_room(4 if self.distinct else 8)
        indices = self.indices.new_empty(self.num_edges)
        salts = None if self.distinct else torch.empty_like(indices)
        for edges in self.edges(salted=True):
            indices[edges.place] = edges.src
            if salts is not None and edges.salt is not None:
                salts[edges.place] = edges.salt
        indptr = offsets(self.by_dst.degrees())
        return Layout(self.num_src, indptr, indices, distinct=self.distinct, given_salts=salts)

    @property
    def explicit(self) -> "Layout":
        """`expanded()`, kept: for calls with per-edge terms or weights, which hold memory for each edge anyway."""
        return self if self.bicliques is None else self._expansion

    @cached_property
    def _expansion(self) -> "Layout":
        return self.expanded()

    def select(self, rows: Tensor) -> "Layout":
        """The layout whose destinations are these int64 rows, in this order."""
        start = self.indptr[rows]
        explicit = take_spans(self.indices, start, self.indptr[rows + 1] - start)
        bicliques, shared = None, self.by_dst.shared
        if self.bicliques is not None and shared is not None:
            first = shared.member_ptr[rows]
            members, row = spans(first, shared.member_ptr[rows + 1] - first)
            blocks, block = shared.block[shared.members[members]].unique(return_inverse=True)
            dst_ptr, by_block = group_by(block.int(), len(blocks))
            src_ptr, src = self.bicliques[:2]
            sources = take_spans(src, src_ptr[blocks], src_ptr.diff()[blocks])
            bicliques = Bicliques(*sources, dst_ptr, row[by_block].int())
        return Layout(self.num_src, *explicit, bicliques, distinct=self.distinct)

    def _arguments(self) -> tuple[Any, ...]:
        stored = self.num_src, self.indptr, self.indices, self.bicliques, self.order
        return *stored, self.distinct, self.symmetric, self.given_salts

    def _rows(self, indptr: Tensor, indices: Tensor, by_dst: bool) -> Rows:
        shared = None
        if (blocks := self.bicliques) is not None:
            src_salts, dst_salts = (None, None) if self.distinct else _entry_salts(blocks)
            sides = (blocks.src_ptr, blocks.src, src_salts), (blocks.dst_ptr, blocks.dst, dst_salts)
            (ptr, columns, _), members = sides if by_dst else sides[::-1]
            shared = Shared.of(ptr + self.num_explicit, *members, num_rows=len(indptr) - 1)
            indices = torch.cat([indices, columns])
        return Rows(indptr, indices, shared, self.num_explicit, self.num_edges)

    def _transposition(self) -> Tensor:
        """The place in `by_dst` of each explicit edge of the transpose. Not kept: few calls need it."""
        return group_by(self.indices, self.num_src)[1]

    def _explicit_salts(self) -> Sided | None:
        if self.given_salts is not None:
            return Sided(self.given_salts, self.given_salts[self._transposition()])
        if self.symmetric or self.num_explicit < 2:
            return None
        columns = self.by_src.indices[: self.num_explicit]
        repeats = torch.nn.functional.pad(columns[1:] == columns[:-1], (1, 1))
        repeats = repeats.index_fill_(0, self.by_src.indptr, False)[:-1]
        if not repeats.any():
            return None
        # Any values that differ within a run of repeats will do. The first keeps 0, as an edge with no twin does.
        by_src = repeats.cumsum(0, dtype=torch.int32) * repeats
        by_dst = torch.empty_like(by_src)
        by_dst[self._transposition()] = by_src
        return Sided(by_dst, by_src)


def unpickled(version: int, *arguments: Any) -> Layout:
    """Users' pickles name this function and `Bicliques`, so neither may move."""
    if version > PICKLE_VERSION:
        raise ValueError(f"this Adjacency was saved in format {version} by a newer hetkern; upgrade to load it")
    return Layout(*arguments)


def block_diagonal(layouts: Sequence[Layout]) -> Layout:
    """One layout that holds each of these, with sources and destinations numbered on from the one before."""
    degrees, indices, blocks = [], [], []
    num_src = num_dst = 0
    for layout in layouts:
        degrees.append(layout.indptr.diff())
        indices.append(layout.indices + num_src)
        if (own := layout.bicliques) is not None:
            blocks.append((own.src_ptr.diff(), own.src + num_src, own.dst_ptr.diff(), own.dst + num_dst))
        num_src, num_dst = num_src + layout.num_src, num_dst + layout.num_dst
    bicliques = None
    if blocks:
        src_sizes, src, dst_sizes, dst = map(torch.cat, zip(*blocks, strict=True))
        bicliques = Bicliques(offsets(src_sizes), src, offsets(dst_sizes), dst)
    distinct = all(layout.distinct for layout in layouts)
    symmetric = all(layout.symmetric for layout in layouts)
    indptr = offsets(torch.cat(degrees))
    order = None if blocks else _joined_order(layouts)
    return Layout(num_src, indptr, torch.cat(indices), bicliques, order, distinct, symmetric)


def _joined_order(layouts: Sequence[Layout]) -> Tensor | None:
    if all(layout.order is None for layout in layouts):
        return None
    total = sum(layout.num_edges for layout in layouts)
    order = torch.arange(total, dtype=torch.int32 if total < 2**31 else torch.int64, device=layouts[0].device)
    for layout, part in zip(layouts, order.split([layout.num_edges for layout in layouts]), strict=True):
        if layout.order is not None:
            part.copy_(part[layout.order])
    return order


def _entry_salts(blocks: Bicliques) -> tuple[Tensor, Tensor]:
    """Salts of the source and destination entries, whose sums differ between the instances of one pair."""

    def spread(count: int, multiplier: int) -> Tensor:
        return (torch.arange(1, count + 1, device=blocks.src.device) * multiplier).int()

    return spread(len(blocks.src), 0x9E3779B1), spread(len(blocks.dst), 0x85EBCA6B)
