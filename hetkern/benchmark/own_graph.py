"""Both kernels on a user's own graph, beside the peers that fit in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hetkern.benchmark.attention import AttentionCalls
from hetkern.benchmark.bilstm_mean import bilstm_calls
from hetkern.benchmark.timing import Call, Timing, race
from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.memory import available_bytes
from hetkern.sampling import WalkGraph, restart_neighbours

# Enough rows to fill the device, and few enough for nn.LSTM's 100 KiB a row.
_MOST_LSTM_ROWS = {"cuda": 100_000, "cpu": 4_000}


class Result(NamedTuple):
    workload: str
    edges: int
    timings: dict[str, Timing | None]  # ours first; None for a peer that does not fit


class Settings(NamedTuple):
    heads: int = 8
    width: int = 8
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0
    pyg: bool = True
    compile_pyg: bool = False
    seconds: float = 0.3


def time_kernels(graph: HeteroGraph, paths: Sequence[str], settings: Settings) -> Iterator[Result]:
    """Attention on each meta-path, then the Bi-LSTM on restart-walk neighbours, on the graph's device."""
    for path in paths:
        yield _time_attention(graph, path, settings)
    yield _time_bilstm(graph, settings)


def _time_attention(graph: HeteroGraph, path: str, settings: Settings) -> Result:
    adjacency = graph.metapath(path, self_loops=True)
    calls = AttentionCalls(adjacency, settings.heads, settings.width, settings.dtype)
    edges, room = adjacency.num_edges, available_bytes(graph.device)
    peers: dict[str, Call | None] = {}
    if settings.pyg:
        # PyG's peak is about five [edges, features] tensors.
        fits = edges * (5 * calls.h[:1].nbytes + 32 * settings.heads + 16) < room
        for name, compiled in [("PyG", False), ("PyG compiled", True)][: 1 + settings.compile_pyg]:
            peers[name] = calls.pyg(compiled, settings.dropout) if fits else None
    peers["two SpMMs"] = calls.spmm() if edges < 2**31 and 64 * edges < room else None
    runnable = {"hetkern": calls.hetkern(dropout=settings.dropout)} | {k: call for k, call in peers.items() if call}
    timings = race(runnable, graph.device, settings.seconds)
    return Result(path, edges, {name: timings.get(name) for name in ("hetkern", *peers)})


def _time_bilstm(graph: HeteroGraph, settings: Settings) -> Result:
    walker = WalkGraph(graph)
    starts = torch.randperm(walker.size, device=graph.device)[: _MOST_LSTM_ROWS[graph.device.type]]
    tables = restart_neighbours(walker, starts)
    kind = max(tables, key=lambda name: int((tables[name] >= 0).sum()))
    x = torch.randn(graph.num_nodes[kind], 128, dtype=settings.dtype, device=graph.device)
    timings = race(bilstm_calls(x, tables[kind]), graph.device, settings.seconds)
    return Result(f"Bi-LSTM over {kind} neighbours", int((tables[kind] >= 0).sum()), timings)
