"""Turns the graphs that a layer is given into adjacencies."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.handle import layout_of
from hetkern.graph.indexing import MAX_NODES, check_ids
from hetkern.graph.layout import Layout, block_diagonal
from hetkern.ops.edge_digest import EdgeDigest, EdgeList, Ids, Summary
from hetkern.pyg.listed_layout import sorted_layout
from hetkern.pyg.self_loops import with_missing_loops, with_new_loops

# Up to this many edges, comparing them with a copy takes less time than setting up their digest. Not on a GPU, where
# the calls before a capture must set that up.
_FEW_EDGES = 1 << 16


class Request(NamedTuple):
    """What to make of some graphs, each an edge index, a transposed sparse matrix or an adjacency's handle."""

    num_src: Sequence[int]  # of each graph
    num_dst: Sequence[int]
    groups: Sequence[int]  # the first groups[0] graphs become one block-diagonal adjacency, and so on
    names: str  # a line for each graph, for errors
    flipped: bool = False  # an edge index holds its destinations in row 0
    loops: int | None = None  # a lone graph loses its loops, then gains one on each of this many nodes
    ordered: bool = False  # per-edge terms follow the graphs' own edge orders, one graph after another


class Conversion:
    """The adjacencies for a request, and the means to tell whether its graphs still hold the same edges."""

    def __init__(self, graphs: Sequence[Tensor], request: Request) -> None:
        self._num_src, self._num_dst = _sums(request.num_src, request.groups), _sums(request.num_dst, request.groups)
        if (most := max(self._num_src + self._num_dst)) > MAX_NODES:
            raise ValueError(f"the relations into one node type may span {MAX_NODES:,} nodes in all, got {most:,}")
        self._request, self._digest = request, EdgeDigest()
        self._all_listed = not any(map(_is_handle, graphs))
        lists = self._lists(graphs)
        self._counts = _lengths(lists)
        if self._all_listed:
            layouts = self._sorted_by_group(self._pack(graphs, lists))
        else:
            layouts = self._joined(graphs, self._pack(graphs, lists).split(self._counts, 1) if lists else ())
        self.adjacencies = [Adjacency(layout) for layout in layouts]
        self._copy = None
        if any(graph.layout == torch.sparse_csr for graph in graphs):
            self._read(self._lists(graphs, as_stored=True))
        elif self._all_listed and sum(self._counts) <= _FEW_EDGES and all(x.is_cpu and not x.is_sparse for x in graphs):
            self._copy = torch.cat(list(graphs), 1)

    def matches(self, graphs: Sequence[Tensor], capturing: bool) -> bool:
        """Reads the edges once and waits for the answer. A CUDA graph cannot wait, so its replays assert it."""
        if not self._counts:
            return True
        if self._copy is not None:
            same_sizes = [graph.shape[1] for graph in graphs] == self._counts
            return same_sizes and torch.equal(torch.cat(list(graphs), 1) if graphs[1:] else graphs[0], self._copy)
        lists = self._lists(graphs, as_stored=True)
        if _lengths(lists) != self._counts:
            return False
        summary = self._digest(lists)
        if capturing:
            message = "hetkern: an edge_index changed after its layer was captured in a CUDA graph"
            torch._assert_async((summary == self._summary_on_device).all(), message)
            return True
        return Summary(*summary.tolist()) == self._summary

    def _lists(self, graphs: Sequence[Tensor], as_stored: bool = False) -> list[EdgeList]:
        """The graphs that can change. Where all can, their ids are shifted to their block of the diagonal."""
        request, lists = self._request, []
        for group in _chunks(list(zip(graphs, request.num_src, request.num_dst, strict=True)), request.groups):
            src_shift = dst_shift = 0
            for graph, num_src, num_dst in group:
                if as_stored and graph.layout == torch.sparse_csr:
                    stored = Ids(graph.col_indices(), num_src, 0), Ids(graph.crow_indices(), 2**63 - 1, 0)
                    lists += [EdgeList(ids, ids) for ids in stored]
                elif not _is_handle(graph):
                    src, dst = _ends(graph, request.flipped)
                    lists.append(EdgeList(Ids(src, num_src, src_shift), Ids(dst, num_dst, dst_shift)))
                if self._all_listed:
                    src_shift, dst_shift = src_shift + num_src, dst_shift + num_dst
        return lists

    def _read(self, lists: Sequence[EdgeList], packed: Tensor | None = None) -> None:
        self._counts, self._summary_on_device = _lengths(lists), self._digest(lists, packed)
        self._summary = Summary(*self._summary_on_device.tolist())

    def _pack(self, graphs: Sequence[Tensor], lists: Sequence[EdgeList]) -> Tensor:
        packed = lists[0].src.ids.new_empty(2, sum(self._counts), dtype=torch.int32)
        self._read(lists, packed)
        if self._summary.out_of_range:
            named = zip(self._request.names.split("\n"), graphs, strict=False)
            for name, (src, dst) in zip((name for name, graph in named if not _is_handle(graph)), lists, strict=False):
                check_ids(src.ids[None], {f"a source in {name}": src.num_nodes})
                check_ids(dst.ids[None], {f"a destination in {name}": dst.num_nodes})
        return packed

    def _sorted_by_group(self, packed: Tensor) -> list[Layout]:
        request = self._request
        if request.loops is not None:
            packed = with_new_loops(packed, request.loops, self._summary.loops > 0)
        parts = packed.split(_sums(self._counts, request.groups), 1) if len(request.groups) > 1 else [packed]
        return list(map(sorted_layout, parts, self._num_src, self._num_dst))

    def _joined(self, graphs: Sequence[Tensor], packed: Sequence[Tensor]) -> list[Layout]:
        request, edges = self._request, iter(packed)
        layouts = [
            layout_of(graph) if _is_handle(graph) else sorted_layout(next(edges), num_src, num_dst)
            for graph, num_src, num_dst in zip(graphs, request.num_src, request.num_dst, strict=True)
        ]
        if request.loops is not None:
            (layout,) = layouts
            if layout.distinct and not request.ordered:
                return [with_missing_loops(layout, request.loops)]
            looped = with_new_loops(layout.edge_index().int(), request.loops)
            return [sorted_layout(looped, layout.num_src, layout.num_dst)]
        return [_as_one(group, request.ordered) for group in _chunks(layouts, request.groups)]


def _is_handle(graph: Tensor) -> bool:
    return graph.dim() == 1


def _lengths(lists: Sequence[EdgeList]) -> list[int]:
    return [edges.src.ids.shape[0] for edges in lists]


def _ends(graph: Tensor, flipped: bool) -> Sequence[Tensor]:
    """The source and the destination of each edge."""
    if graph.layout == torch.strided:
        return graph.unbind()[::-1] if flipped else graph.unbind()
    if graph.layout == torch.sparse_coo:
        return graph.indices().unbind()[::-1]
    columns = graph.col_indices()
    return columns, torch.repeat_interleave(graph.crow_indices().diff(), output_size=len(columns))


def _as_one(layouts: Sequence[Layout], ordered: bool) -> Layout:
    if len(layouts) == 1:
        return layouts[0]
    # A block diagonal keeps its parts' edge orders only where it has no bicliques.
    return block_diagonal([layout.expanded() for layout in layouts] if ordered else layouts)


def _chunks[T](items: Sequence[T], lengths: Sequence[int]) -> list[list[T]]:
    rest = iter(items)
    return [list(islice(rest, length)) for length in lengths]


def _sums(counts: Sequence[int], lengths: Sequence[int]) -> list[int]:
    rest = iter(counts)
    return [sum(islice(rest, length)) for length in lengths]
