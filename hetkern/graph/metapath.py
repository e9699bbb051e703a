"""Builds the graph of a meta-path from the relations along it."""

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.cover import Cover, Size, cover_of
from hetkern.graph.csr import Csr, hop_csr
from hetkern.graph.fields import as_tensor
from hetkern.graph.indexing import check_ids, check_integers
from hetkern.graph.layout import Layout
from hetkern.graph.memory import MetapathTooLargeError, available_bytes, in_bytes, roughly
from hetkern.graph.path import Hop, Hops, PathSpec, goes_there_and_back, resolve, spelling
from hetkern.graph.product import Product

if TYPE_CHECKING:
    from hetkern.graph.hetero import HeteroGraph

Ids = Tensor | Sequence[int]

# A product of more instances than this takes seconds to count, so a sample of its destinations is counted first.
CHEAP_INSTANCES = 2 * 10**9
_SAMPLED_ROWS = 512
# Asking the system for its free memory takes as long as building a small meta-path.
_SURELY_FREE = 1 << 24


class Footprint(NamedTuple):
    """How large a meta-path is."""

    edges: int
    in_bicliques: int  # the edges among those that are not stored one by one
    nbytes: int  # the memory that it needs, with the transpose for training
    exact: bool  # or else estimated from a sample of its destinations


class Metapath:
    """A meta-path with its own copy of the relations along it. Later edits to the graph do not reach it.

    The arguments are those of `HeteroGraph.metapath`. Use it to build many sets of rows, or to learn a size first.
    """

    def __init__(self, graph: "HeteroGraph", path: PathSpec, self_loops: bool = False, instances: bool = False) -> None:
        self.hops, self.instances = resolve(graph, path), instances
        self._name = path if isinstance(path, str) else spelling(self.hops)
        self.self_loops = self_loops and self.hops[0].source == self.hops[-1].destination
        self._symmetric = goes_there_and_back(graph, self.hops)
        # From the destinations back to the sources, which is the order that rows are expanded in.
        if self._symmetric:
            steps = [_both_ways(graph, hop) for hop in self.hops[len(self.hops) // 2 :]]
            self._chain = [step for step, _ in reversed(steps)] + [back for _, back in steps]
        else:
            self._chain = [hop_csr(graph, hop) for hop in reversed(self.hops)]
        self.num_src, self.num_dst = self._chain[-1].num_columns, self._chain[0].num_rows
        self.device = self._chain[0].indptr.device

    def adjacency(self, rows: Ids | None = None) -> Adjacency:
        """The edges into every destination, or into these, numbered 0, 1, ... in the order given."""
        if rows is not None:
            rows = check_integers("rows", as_tensor("rows", rows), dims=1).to(self.device, torch.int64)
            check_ids(rows[None], {"a destination in rows": self.num_dst})
        product = self._product(rows)
        symmetric = self._symmetric and rows is None and not self.instances
        explicit, blocks = self._fitting(product, blocks=True, symmetric=symmetric).build()
        symmetric = symmetric and blocks is None
        return Adjacency(Layout(self.num_src, *explicit[:2], blocks, distinct=product.distinct, symmetric=symmetric))

    def footprint(self) -> Footprint:
        """The size of `adjacency()`, without building it: exact where that is quick."""
        product = self._product(None)
        stride = _stride(product)
        size = cover_of(product, blocks=True).size(stride)
        nbytes = _bytes_needed(size, self._symmetric and not self.instances)
        return Footprint(size.edges, size.edges - size.explicit, nbytes, exact=stride == 1)

    def _product(self, rows: Tensor | None) -> Product:
        """The path cut at its narrowest node type, with the two halves multiplied out."""
        chain = self._chain if rows is None else _reached(self._chain, rows)
        if len(chain) == 1:
            chain = [Csr.identity(chain[0].num_rows, self.device), *chain]
        cut = min(range(1, len(chain)), key=lambda at: (chain[at].num_rows, abs(2 * at - len(chain))))
        left = self._multiplied(chain[:cut])
        mirrored = self._symmetric and rows is None and 2 * cut == len(chain)
        right = left.transposed() if mirrored and cut > 1 else self._multiplied(chain[cut:])
        product = Product(left, right, not self.instances, mirrored)
        if not self.self_loops:
            return product
        own = torch.arange(self.num_dst, device=self.device) if rows is None else rows
        # On a path that goes there and back, whatever gets to the middle also gets home.
        reached = left.indptr.diff() > 0 if self._symmetric and 2 * cut == len(chain) else product.reaches(own)
        lacking = (~reached).nonzero().flatten()
        return product.with_edges(lacking, own[lacking])

    def _multiplied(self, chain: list[Csr]) -> Csr:
        """The product of some steps, taken from the narrower end so that every partial product is narrow."""

        def times(left: Csr, right: Csr) -> Csr:
            return self._fitting(Product(left, right, distinct=not self.instances), blocks=False).build()[0]

        if chain[0].num_rows <= chain[-1].num_columns:
            return functools.reduce(times, chain)
        return functools.reduce(lambda right, left: times(left, right), reversed(chain))

    def _fitting(self, product: Product, blocks: bool, symmetric: bool = False) -> Cover:
        """A cover of the product that fits in memory, or the error that says why there is none."""
        cover = cover_of(product, blocks)
        shortage = functools.partial(_shortage, symmetric=symmetric, places=cover.places)
        if not shortage(Size(product.instances, product.instances, 0), symmetric=False):
            return cover
        stride = _stride(product)
        size = cover.size(stride)
        if stride > 1 and not shortage(size, slack=1.5):  # too close to leave to an estimate
            size, stride = cover.size(), 1
        if not (lack := shortage(size)):
            return cover
        if stride == 1 and not shortage(Size(size.edges, size.edges, 0)):
            return cover_of(product, blocks=False)  # slower, but it is its own transpose
        about, edges = ("about ", roughly(size.edges)) if stride > 1 else ("", f"{size.edges:,}")
        options = "" if self.instances else "count path instances (instances=True, --instances), "
        raise MetapathTooLargeError(
            f"{'' if blocks else 'a part of '}meta-path {self._name} has {about}{edges} edges and needs "
            f"{about}{lack}; sample its neighbours (hetkern.sampling, --fanout), {options}or build fewer rows at a "
            "time (rows=)"
        )


class _Kept(NamedTuple):
    """The paths that a graph has built rows of, and a copy of what they were made from."""

    num_nodes: dict[str, int]
    edges: dict[tuple[str, str, str], Tensor]
    paths: dict[tuple[Hops, bool, bool], Metapath]

    def is_stale(self, graph: "HeteroGraph", hops: Hops) -> bool:
        """Compares the edges themselves, since an edit through NumPy or `.data` leaves no other trace."""
        pairs = ((self.edges[key], graph.edges[key]) for key in self.edges.keys() & {hop.key for hop in hops})
        return self.num_nodes != graph.num_nodes or not all(a.device == b.device and a.equal(b) for a, b in pairs)


_kept: "weakref.WeakKeyDictionary[HeteroGraph, _Kept]" = weakref.WeakKeyDictionary()


def metapath(
    graph: "HeteroGraph", path: PathSpec, self_loops: bool = False, *, instances: bool = False, rows: Ids | None = None
) -> Adjacency:
    """See `HeteroGraph.metapath`."""
    if rows is None:
        return Metapath(graph, path, self_loops, instances).adjacency()
    hops = resolve(graph, path)
    if graph not in _kept or _kept[graph].is_stale(graph, hops):
        _kept[graph] = _Kept(dict(graph.num_nodes), {}, {})
    kept, key = _kept[graph], (hops, self_loops, instances)
    if key not in kept.paths:
        kept.paths[key] = Metapath(graph, *key)
        for relation in {hop.key for hop in hops} - kept.edges.keys():
            kept.edges[relation] = graph.edges[relation].clone()
    return kept.paths[key].adjacency(rows)


def _both_ways(graph: "HeteroGraph", hop: Hop) -> tuple[Csr, Csr]:
    """A hop and the way back. The one that walks its relation backwards needs no sort."""
    stored = hop_csr(graph, hop if hop.reverse else hop.flipped())
    return (stored, stored.transposed()) if hop.reverse else (stored.transposed(), stored)


def _reached(chain: list[Csr], rows: Tensor) -> list[Csr]:
    """The part of each step that these destinations reach, with the nodes between steps numbered afresh."""
    steps = []
    for step in chain[:-1]:
        indptr, indices, _ = step.select(rows)
        rows, renumbered = indices.unique(return_inverse=True)
        steps.append(Csr(indptr, renumbered.int(), len(rows)))
    return [*steps, chain[-1].select(rows)]


def _stride(product: Product) -> int:
    """1 where an exact count is quick, and otherwise the stride of a sample."""
    quick = product.instances <= CHEAP_INSTANCES or not product.overlaps
    return 1 if quick else max(1, product.left.num_rows // _SAMPLED_ROWS)


def _shortage(size: Size, symmetric: bool, places: tuple[torch.device, torch.device], slack: float = 1) -> str | None:
    """What is needed and what is free, where the first is over `slack` times the second."""
    demands = {places[0]: 4 * size.explicit, places[1]: _bytes_needed(size, symmetric)}
    for place, needed in reversed(demands.items()):
        if needed > _SURELY_FREE and needed > slack * (free := available_bytes(place)):
            return f"{in_bytes(needed)}, but {in_bytes(free)} is free on {place}"
    return None


def _bytes_needed(size: Size, symmetric: bool) -> int:
    """The peak. An explicit edge takes 4 bytes and may be copied once; the rest is for making a transpose."""
    return (8 if symmetric and not size.entries else 26) * size.explicit + 64 * size.entries
