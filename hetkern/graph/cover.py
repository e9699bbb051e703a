"""Stores a product as bicliques (blocks) plus explicit edges, counting before it allocates."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hetkern.backend import kernels, why_unusable
from hetkern.graph.csr import Csr
from hetkern.graph.indexing import MAX_NODES, offsets, owners, pair_keys, sent
from hetkern.graph.layout import Bicliques
from hetkern.graph.memory import available_bytes
from hetkern.graph.prefix_tree import PrefixTree
from hetkern.graph.product import Product

# The cost rule, in explicit edges' worth of attention. An entry is one source or destination of a block.
ENTRY_COST = 32
SCAN_COST = 50_000  # of having any blocks
MIN_SAVING = 0.2  # the share of the whole cost that blocks must save
# Instances listed at once by torch ops, at some 50 bytes each.
CHUNK = {"cpu": 1 << 20, "cuda": 1 << 25}
# A GPU reads about this many bytes of bits in the time that the host takes for one instance.
_BIT_BYTES = 2000
HOST = torch.device("cpu")


class Size(NamedTuple):
    """The true number of edges, and what is stored for them."""

    edges: int
    explicit: int
    entries: int

    def blocks_pay(self) -> bool:
        return self.explicit + ENTRY_COST * self.entries + SCAN_COST < (1 - MIN_SAVING) * self.edges


class Cover(Protocol):
    """A way to store a product."""

    places: tuple[torch.device, torch.device]  # where the edges are listed, and where they end

    def size(self, stride: int = 1) -> Size:
        """Exact, or with a stride perhaps an estimate from that share of the destinations."""

    def build(self) -> tuple[Csr, Bicliques | None]:
        """The explicit edges and the blocks, on the product's device."""


def cover_of(product: Product, blocks: bool) -> Cover:
    """The best way that this machine has. Without `blocks`, every edge is explicit."""
    blocks = blocks and Size(product.instances, 0, 0).blocks_pay()
    if not product.overlaps or why_unusable("cpu") is not None:
        return MiddleCover(product, blocks and not product.overlaps)
    if blocks:
        unshared = int(product.sizes.masked_fill(product.destinations > ENTRY_COST, 0).sum())
        blocks = Size(product.instances, unshared, 0).blocks_pay()
    if blocks and BitCover.suits(product):
        return BitCover(product)
    return TreeCover(product, blocks) if blocks or product.device == HOST else MiddleCover(product, blocks=False)


class MiddleCover:
    """Makes a block of each large middle node and lists the other instances, in torch ops on any device.

    Middle nodes that overlap cannot be blocks; their instances are listed and the repeats dropped.
    """

    def __init__(self, product: Product, blocks: bool) -> None:
        self.product, self.places = product, (product.device, product.device)
        self._chosen, self._listed_sources = None, product.sources
        self._size = Size(product.instances, product.instances, 0)
        if blocks:
            chosen = (product.sizes > ENTRY_COST * (product.destinations + product.sources)).nonzero().flatten()
            counts = torch.stack([product.sizes, product.sources, product.destinations]).index_select(1, chosen)
            in_blocks, *self._entries = counts.sum(1).tolist()
            if (size := Size(product.instances, product.instances - in_blocks, sum(self._entries))).blocks_pay():
                self._chosen, self._listed_sources, self._size = chosen, product.sources.index_fill(0, chosen, 0), size

    def size(self, stride: int = 1) -> Size:
        if not self.product.overlaps:
            return self._size
        left = self.product.left
        sample = left.select(torch.arange(0, left.num_rows, stride, device=self.product.device))
        edges = sum(len(part.indices) for part in self._in_chunks(sample)) * left.num_rows // sample.num_rows
        return Size(edges, edges, 0)

    def build(self) -> tuple[Csr, Bicliques | None]:
        product = self.product
        if self._size.explicit <= _chunk(product.device):
            explicit = self._listed(product.left, self._size.explicit)
        else:
            parts = ((part.indptr.diff(), part.indices) for part in self._in_chunks(product.left))
            degrees, indices = map(torch.cat, zip(*parts, strict=True))
            explicit = Csr(offsets(degrees), indices, product.right.num_columns)
        if self._chosen is None:
            return explicit, None
        src = product.right.select(self._chosen, product.sources, self._entries[0])
        dst = src if product.mirrored else product.by_middle.select(self._chosen, total=self._entries[1])
        return explicit, Bicliques(*src[:2], *dst[:2])

    def _in_chunks(self, left: Csr) -> Iterator[Csr]:
        """The explicit edges, some rows at a time."""
        before = offsets(self._listed_sources.index_select(0, left.indices))[left.indptr]
        goals = torch.arange(0, int(before[-1]), _chunk(before.device), device=before.device)[1:]
        cuts = [0, *torch.searchsorted(before, goals).tolist(), left.num_rows]
        bounds = zip(cuts, left.indptr[cuts].tolist(), before[cuts].tolist(), strict=True)
        for (first, start, done), (last, end, due) in itertools.pairwise(bounds):
            rows = Csr(left.indptr[first : last + 1] - start, left.indices[start:end], left.num_columns)
            yield self._listed(rows, due - done)

    def _listed(self, left: Csr, instances: int) -> Csr:
        ptr, indices, num_src = self.product.right.select(left.indices, self._listed_sources, instances)
        ptr = ptr.index_select(0, left.indptr)
        if not self.product.overlaps:
            return Csr(ptr, indices, num_src)
        pairs = pair_keys(owners(ptr, instances), indices).unique()
        firsts = torch.arange(0, len(ptr) << 32, 1 << 32, device=ptr.device)
        return Csr(torch.searchsorted(pairs, firsts), pairs.int(), num_src)


class TreeCover:
    """Cuts overlapping middle nodes into disjoint blocks, in C++ on the host. See csrc/cpu/cover.cpp."""

    def __init__(self, product: Product, blocks: bool) -> None:
        self.product, self.places = product, (HOST, product.device)
        self.entry_cost = ENTRY_COST if blocks else MAX_NODES
        self.tree = tree = PrefixTree(product, max(self.entry_cost, 1))
        left, right = product.left.to(HOST), product.right.to(HOST)
        ranks, *tables = map(torch.from_numpy, (tree.ranks, tree.order, tree.home, tree.nodes))
        middles = left.indices.clone()
        torch.ops.hetkern_cpu.sort_by_rank(left.indptr, ranks, middles)
        self.arguments = [left.indptr, middles, right.indptr, right.indices, *tables], right.num_columns

    def size(self, stride: int = 1) -> Size:
        return (self._exact if stride == 1 else self._count(stride))[0]

    def build(self) -> tuple[Csr, Bicliques | None]:
        size, degrees, block_sources = self._exact
        indptr, block_ptr = offsets(degrees), offsets(block_sources)
        indices, src = (degrees.new_empty(count, dtype=torch.int32) for count in (size.explicit, int(block_ptr[-1])))
        entry_cost, device = self.entry_cost if size.entries else MAX_NODES, self.product.device
        torch.ops.hetkern_cpu.cover_fill(*self.arguments, entry_cost, indptr, block_ptr, indices, src)
        explicit = Csr(indptr, indices, self.product.right.num_columns).to(device)
        return explicit, self.tree.bicliques(block_sources.numpy(), src.to(device)) if size.entries else None

    @cached_property
    def _exact(self) -> tuple[Size, Tensor, Tensor]:
        return self._count(1)

    def _count(self, stride: int) -> tuple[Size, Tensor, Tensor]:
        """The size, each destination's explicit edges, and the sources of each tree node's block."""
        rows = len(self.tree.order)
        degrees = torch.zeros(2, rows, dtype=torch.int64, device=HOST)
        block_sources = degrees.new_zeros(len(self.tree.nodes))
        torch.ops.hetkern_cpu.cover_count(*self.arguments, self.entry_cost, stride, *degrees, block_sources)
        explicit, edges = (total * rows // len(range(0, rows, stride)) for total in degrees.sum(1).tolist())
        size = Size(edges, explicit, self.tree.entries(block_sources.numpy()))
        if size.blocks_pay():
            return size, degrees[0], block_sources
        return Size(edges, edges, 0), degrees[1], block_sources.zero_()


class BitCover:
    """The blocks that `TreeCover` cuts, with the sets of sources joined on the GPU. See kernels/cover.py.

    Its items are the destinations, then the tree's nodes, and last an empty set.
    """

    def __init__(self, product: Product) -> None:
        self.product, self.places = product, (product.device, product.device)
        self.tree = tree = PrefixTree(product, max(ENTRY_COST, 1))
        self._kernels, rows = kernels("triton", "cover"), len(tree.order)
        self._bits = self._kernels.packed(product.right)
        destination = np.concatenate([np.arange(rows), tree.order[tree.first], [0]], dtype=np.int32)
        rank = np.concatenate([np.full(rows, MAX_NODES), tree.rank, [-1]], dtype=np.int32)
        self._ranks = sent(tree.ranks, product.device)
        self._items = sent(np.stack([destination, rank], 1), product.device)
        self._counts = self._kernels.cover_count(product.left, self._ranks, self._bits, self._items)
        sizes = self._counts.sum(1).cpu().numpy()
        self._above = self._blocks_above(sizes)
        own, edges = sizes - sizes[self._above], int(sizes[:rows].sum())
        self._block_sources = own[rows:-1]
        self._size = Size(edges, int(own[:rows].sum()), tree.entries(self._block_sources))
        if not self._size.blocks_pay():
            self._above[:rows], self._above[rows:] = len(sizes) - 1, np.arange(rows, len(sizes))
            self._size, self._block_sources = Size(edges, edges, 0), self._block_sources[:0]

    @staticmethod
    def suits(product: Product) -> bool:
        """Whether the product is dense enough for bits to be quicker than lists, and they take little of the GPU."""
        if product.device.type != "cuda" or why_unusable("triton") is not None:
            return False
        row_bytes, left = 4 * kernels("triton", "cover").words_for(product.right.num_columns), product.left
        read = (len(left.indices) + left.num_rows + left.num_columns) * row_bytes
        held = (left.num_columns + left.num_rows // 16) * row_bytes  # the bits, and the counts of each part
        return read <= _BIT_BYTES * product.instances and (held < 1 << 25 or 4 * held < available_bytes(product.device))

    def size(self, stride: int = 1) -> Size:
        return self._size

    def build(self) -> tuple[Csr, Bicliques | None]:
        left, size, parts = self.product.left, self._size, self._counts.shape[1]
        above = sent(self._above, self.product.device)
        ptr = offsets((self._counts - self._counts.index_select(0, above)).view(-1))
        sources = above.new_empty(size.explicit + int(self._block_sources.sum()))
        self._kernels.cover_fill(left, self._ranks, self._bits, self._items, above, ptr, sources)
        indptr = ptr[: left.num_rows * parts + 1 : parts].contiguous()
        explicit = Csr(indptr, sources[: size.explicit], self.product.right.num_columns)
        if not size.entries:
            return explicit, None
        return explicit, self.tree.bicliques(self._block_sources, sources[size.explicit :].clone())

    def _blocks_above(self, sizes: np.ndarray) -> np.ndarray:
        """For each item, the one whose sources it leaves out: the nearest block above, or itself if it is no block."""
        tree, rows, empty = self.tree, len(self.tree.order), len(sizes) - 1
        above, size = np.arange(len(sizes), dtype=np.int32), sizes[rows:].tolist()
        holder = [empty] * len(size)  # of each node: itself, or the nearest block above. The root's parent is -1.
        for node, (parent, members) in enumerate(zip(tree.parent.tolist(), tree.members.tolist(), strict=True)):
            holder[node] = holder[parent]
            sources = size[node] - size[holder[parent] - rows]
            if sources * members > ENTRY_COST * (sources + members):
                above[rows + node], holder[node] = holder[parent], rows + node
        above[tree.order] = np.array(holder, np.int32)[tree.home]
        return above


def _chunk(device: torch.device) -> int:
    return CHUNK.get(device.type, CHUNK["cpu"])
