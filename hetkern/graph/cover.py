"""Stores a product as bicliques (blocks) plus explicit edges, counting before it allocates."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hetkern.backend import why_unusable
from hetkern.graph.csr import Csr
from hetkern.graph.indexing import MAX_NODES, offsets, owners, pair_keys, spans
from hetkern.graph.layout import Bicliques
from hetkern.graph.product import Product

# The cost rule, in explicit edges' worth of attention. An entry is one source or destination of a block.
ENTRY_COST = 32
SCAN_COST = 50_000  # of having any blocks
MIN_SAVING = 0.2  # the share of the whole cost that blocks must save
# Instances listed at once by torch ops, at some 50 bytes each.
CHUNK = {"cpu": 1 << 20, "cuda": 1 << 24}


class Size(NamedTuple):
    """The true number of edges, and what is stored for them."""

    edges: int
    explicit: int
    entries: int

    def blocks_pay(self) -> bool:
        return self.explicit + ENTRY_COST * self.entries + SCAN_COST < (1 - MIN_SAVING) * self.edges


class Cover(Protocol):
    """A way to store a product."""

    def size(self, stride: int = 1) -> Size:
        """Exact, or with a stride perhaps an estimate from that share of the destinations."""

    def build(self) -> tuple[Csr, Bicliques | None]:
        """The explicit edges and the blocks, on the product's device."""


def cover_of(product: Product, blocks: bool) -> Cover:
    """The best way that this machine has. Without `blocks`, every edge is explicit."""
    if blocks:
        shared = (product.destinations * product.sources)[product.destinations > ENTRY_COST]
        blocks = Size(product.instances, product.instances - int(shared.sum()), 0).blocks_pay()
    if product.overlaps and (blocks or product.device.type == "cpu") and why_unusable("cpu") is None:
        return TreeCover(product, blocks)
    return MiddleCover(product, blocks and not product.overlaps)


class MiddleCover:
    """Makes a block of each large middle node and lists the other instances, in torch ops on any device.

    Middle nodes that overlap cannot be blocks; their instances are listed and the repeats dropped.
    """

    def __init__(self, product: Product, blocks: bool) -> None:
        self.product, self.is_block = product, None
        self._size = Size(product.instances, product.instances, 0)
        if blocks:
            edges, entries = product.destinations * product.sources, product.destinations + product.sources
            is_block = edges > ENTRY_COST * entries
            in_blocks, in_entries = torch.stack([edges, entries]).mul_(is_block).sum(1).tolist()
            if (size := Size(product.instances, product.instances - in_blocks, in_entries)).blocks_pay():
                self.is_block, self._size = is_block, size

    def size(self, stride: int = 1) -> Size:
        if not self.product.overlaps:
            return self._size
        left = self.product.left
        sample = left.select(torch.arange(0, left.num_rows, stride, device=self.product.device))
        edges = sum(len(indices) for _, indices in self._listed(sample)) * left.num_rows // sample.num_rows
        return Size(edges, edges, 0)

    def build(self) -> tuple[Csr, Bicliques | None]:
        left, right = self.product.left, self.product.right
        degrees, indices = map(torch.cat, zip(*self._listed(left), strict=True))
        explicit = Csr(offsets(degrees), indices, right.num_columns)
        if self.is_block is None:
            return explicit, None
        chosen = self.is_block.nonzero().flatten()
        return explicit, Bicliques(*right.select(chosen)[:2], *left.transposed().select(chosen)[:2])

    def _listed(self, left: Csr) -> Iterator[tuple[Tensor, Tensor]]:
        """The degrees and sources of the explicit edges, some rows at a time."""
        right, sources = self.product.right, self.product.sources
        lengths = (sources if self.is_block is None else sources * ~self.is_block).index_select(0, left.indices)
        indptr = offsets(lengths)[left.indptr]
        chunk = CHUNK.get(self.product.device.type, CHUNK["cpu"])
        goals = torch.arange(0, int(indptr[-1]), chunk, device=indptr.device)[1:]
        cuts = [0, *torch.searchsorted(indptr, goals).tolist(), left.num_rows]
        for (first, start), (last, end) in itertools.pairwise(zip(cuts, left.indptr[cuts].tolist(), strict=True)):
            at = spans(right.indptr.index_select(0, left.indices[start:end]), lengths[start:end])[0]
            ptr, indices = indptr[first : last + 1], right.indices.index_select(0, at)
            if self.product.overlaps:
                pairs = pair_keys(owners(ptr, len(indices)), indices).unique()
                ptr, indices = torch.searchsorted(pairs, torch.arange(len(ptr), device=ptr.device) << 32), pairs.int()
            yield ptr.diff(), indices


class TreeCover:
    """Cuts overlapping middle nodes into disjoint blocks, in C++ on the host. See csrc/cpu/cover.cpp."""

    def __init__(self, product: Product, blocks: bool) -> None:
        self.product, self.entry_cost = product, ENTRY_COST if blocks else MAX_NODES
        left, right = product.left.to("cpu"), product.right.to("cpu")
        order, home = left.indices.new_empty(2, left.num_rows)
        middles, nodes = left.indices.clone(), left.indices.new_empty(left.num_rows, 4)
        few = max(self.entry_cost, 1)
        count = torch.ops.hetkern_cpu.prefix_tree(left.indptr, _ranks(product, few), few, middles, order, home, nodes)
        self.order, self.first, self.members = order, nodes[:count, 0], nodes[:count, 1] - nodes[:count, 0]
        self.arguments = (
            [left.indptr, middles, right.indptr, right.indices, order, home, nodes[:count]],
            right.num_columns,
        )

    def size(self, stride: int = 1) -> Size:
        return (self._exact if stride == 1 else self._count(stride))[0]

    def build(self) -> tuple[Csr, Bicliques | None]:
        size, degrees, block_sources = self._exact
        indptr, block_ptr = offsets(degrees), offsets(block_sources)
        indices, src = self.order.new_empty(size.explicit), self.order.new_empty(int(block_ptr[-1]))
        entry_cost = self.entry_cost if size.entries else MAX_NODES
        torch.ops.hetkern_cpu.cover_fill(*self.arguments, entry_cost, indptr, block_ptr, indices, src)
        explicit = Csr(indptr, indices, self.product.right.num_columns).to(self.product.device)
        if not size.entries:
            return explicit, None
        is_block = block_sources > 0
        members = self.members[is_block].long()
        dst = self.order[spans(self.first[is_block].long(), members)[0]]
        blocks = offsets(block_sources[is_block]), src, offsets(members), dst
        return explicit, Bicliques(*(part.to(self.product.device) for part in blocks))

    @cached_property
    def _exact(self) -> tuple[Size, Tensor, Tensor]:
        return self._count(1)

    def _count(self, stride: int) -> tuple[Size, Tensor, Tensor]:
        """The size, each destination's explicit edges, and the sources of each tree node's block."""
        rows = len(self.order)
        degrees = self.order.new_zeros(2, rows, dtype=torch.int64)
        block_sources = degrees.new_zeros(len(self.members))
        torch.ops.hetkern_cpu.cover_count(*self.arguments, self.entry_cost, stride, *degrees, block_sources)
        explicit, edges = (total * rows // len(range(0, rows, stride)) for total in degrees.sum(1).tolist())
        size = Size(edges, explicit, int((block_sources + self.members)[block_sources > 0].sum()))
        if size.blocks_pay():
            return size, degrees[0], block_sources
        return Size(edges, edges, 0), degrees[1], block_sources.zero_()


def _ranks(product: Product, few: int) -> Tensor:
    """int32, on the host: 0, 1, ... for the middle nodes with more than `few` destinations, most instances first."""
    ranked = (product.destinations > few).nonzero().flatten()
    by_size = (product.destinations[ranked] * product.sources[ranked]).argsort(descending=True, stable=True)
    ranks = torch.full((product.right.num_rows,), MAX_NODES, dtype=torch.int32, device="cpu")
    ranks[ranked[by_size].cpu()] = torch.arange(len(ranked), dtype=torch.int32, device="cpu")
    return ranks
