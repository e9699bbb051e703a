"""Attention over several graphs in a few launches."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.handle import handle_of, layout_of
from hetkern.graph.layout import Layout
from hetkern.graph.table import TableAdjacency
from hetkern.graph.traced import TracedAdjacency
from hetkern.ops.attention import attention
from hetkern.ops.capture_cache import CaptureCache
from hetkern.ops.stacked import stacked

# Merging copies the stored edges. Past this many (64 MiB), a launch costs nothing beside the work.
_MERGED_EDGES = 1 << 24

_merged = CaptureCache(limit=64)


def path_attention(adjacencies: Sequence[Adjacency], h: Tensor, s_src: Tensor, s_dst: Tensor, **options: Any) -> Tensor:
    """`hetkern.attention` with these options on each adjacency; arguments and results are stacked path after path.

    Small graphs run as one, which is kept for as long as all of them live.
    """
    if not any(isinstance(adjacency, TableAdjacency) for adjacency in adjacencies):
        graphs: Sequence[Adjacency] = [_as_one(run) for run in _runs(adjacencies)]
    elif len(adjacencies) > 1 and not torch.compiler.is_compiling():  # sampled for this step alone
        graphs = [TableAdjacency.block_diagonal(adjacencies)]
    else:
        graphs = adjacencies
    if len(graphs) == 1:
        return attention(graphs[0], h, s_src, s_dst, **options)
    sources, destinations = [graph.num_src for graph in graphs], [graph.num_dst for graph in graphs]
    parts = zip(graphs, h.split(sources), s_src.split(sources), s_dst.split(destinations), strict=True)
    return stacked([attention(*part, **options) for part in parts])


def _runs(adjacencies: Sequence[Adjacency]) -> list[list[Adjacency]]:
    runs: list[list[Adjacency]] = []
    room = -1
    for adjacency in adjacencies:
        size = adjacency.layout.indices.shape[0] + adjacency.num_dst
        if size > room:
            runs.append([])
            room = _MERGED_EDGES
        runs[-1].append(adjacency)
        room -= size
    return runs


def _as_one(run: list[Adjacency]) -> Adjacency:
    if len(run) == 1:
        return run[0]
    if not torch.compiler.is_compiling():
        return _merge([part.layout for part in run])
    size = sum([part.num_src for part in run]), sum([part.num_dst for part in run])
    return TracedAdjacency(_merge_op([part.handle for part in run]), run[0].device, size)


def _merge(layouts: list[Layout]) -> Adjacency:
    # A layout never changes, and its entry goes before another object can take its id.
    key, discard = tuple(map(id, layouts)), _merged.discard

    def make() -> tuple[Adjacency, list[Any]]:
        watchers = [weakref.ref(layout, lambda _: discard(key)) for layout in layouts]
        return Adjacency.block_diagonal([Adjacency(layout) for layout in layouts]), watchers

    return _merged.get(key, layouts[0].device, make)[0]


@torch.library.custom_op("hetkern::merged_handle", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _merge_op(handles: list[Tensor]) -> Tensor:
    return handle_of(_merge([layout_of(handle) for handle in handles]).layout)


@_merge_op.register_fake
def _(handles: list[Tensor]) -> Tensor:
    return torch.empty_like(handles[0])
