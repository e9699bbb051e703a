"""Converts a layer's graphs once, and again when their edges change.

A tensor's identity only finds a candidate, and decides how long that is kept. What it holds is checked at every
use, since a write through NumPy or `.data`, or in inference mode, leaves no other trace.
"""

import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.handle import handle_of
from hetkern.graph.traced import TracedAdjacency
from hetkern.pyg.conversion import Conversion, Request

Graph = Tensor | Adjacency

# Bounds the memory where a lasting graph meets new node counts or new companions at every step.
_USES_OF_A_GRAPH = 4

_conversions: dict[Hashable, Conversion] = {}
_keys_by_graph: dict[int, list[Hashable]] = {}
_lock = threading.RLock()  # reentrant, since collecting garbage may call `_forget` at any moment


def adjacencies_of(
    graphs: Sequence[Graph], request: Request, device: torch.device, num_edges: Sequence[int] = ()
) -> Sequence[Adjacency]:
    """An adjacency for each of the request's groups.

    Under torch.compile they can return attention weights only if `num_edges` gives their edge counts.
    """
    ready = [graph for graph in graphs if isinstance(graph, Adjacency)]
    if len(ready) == len(graphs) == len(request.groups) and request.loops is None:
        return ready
    tensors = [graph.handle if isinstance(graph, Adjacency) else graph for graph in graphs]
    if torch.compiler.is_compiling():
        handles = _handles_op(tensors, *request, device)
        return [TracedAdjacency(x, device, num_edges=num_edges[k] if num_edges else -1) for k, x in enumerate(handles)]
    return _converted(tensors, request, device).adjacencies


@torch.compiler.disable  # where a caller cannot be compiled, as with a sparse matrix, its callees are tried
def _converted(graphs: Sequence[Tensor], request: Request, device: torch.device) -> Conversion:
    key = tuple(map(id, graphs)), device, *map(tuple, request[:3]), *request[4:]
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    conversion = _conversions.get(key)
    if conversion is not None and conversion.matches(graphs, capturing):
        if capturing:  # replays read it, whatever the cache drops later
            weakref.finalize(graphs[0], id, conversion)
        return conversion
    if capturing:
        raise RuntimeError(
            "a graph cannot be converted while a CUDA graph is captured: "
            "run one step on the very same edge_index tensors first"
        )
    del conversion
    _conversions.pop(key, None)
    conversion = Conversion(graphs, request)
    _remember(key, graphs, conversion)
    return conversion


def _remember(key: Hashable, graphs: Sequence[Tensor], conversion: Conversion) -> None:
    with _lock:
        for graph in graphs:
            if id(graph) not in _keys_by_graph:
                weakref.finalize(graph, _forget, id(graph))
            keys = [old for old in _keys_by_graph.get(id(graph), ()) if old in _conversions]
            if len(keys) == _USES_OF_A_GRAPH:
                _conversions.pop(keys.pop(0), None)
            _keys_by_graph[id(graph)] = [*keys, key]
        _conversions[key] = conversion


def _forget(graph_id: int) -> None:
    with _lock:
        for key in _keys_by_graph.pop(graph_id, ()):
            _conversions.pop(key, None)


@torch.library.custom_op("hetkern::adjacency_handles", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _handles_op(
    graphs: Sequence[Tensor],
    num_src: Sequence[int],
    num_dst: Sequence[int],
    groups: Sequence[int],
    names: str,
    flipped: bool,
    loops: int | None,
    ordered: bool,
    device: torch.device,
) -> list[Tensor]:
    conversion = _converted(graphs, Request(num_src, num_dst, groups, names, flipped, loops, ordered), device)
    return [handle_of(adjacency.layout) for adjacency in conversion.adjacencies]


@_handles_op.register_fake
def _(graphs: Sequence[Tensor], num_src: Any, num_dst: Any, groups: Sequence[int], *rest: Any) -> list[Tensor]:
    return [torch.empty(1, dtype=torch.int64, device="cpu") for _ in groups]
