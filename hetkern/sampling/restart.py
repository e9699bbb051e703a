"""HetGNN's neighbours: the nodes of each type that a walk with restarts visits most."""

import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from hetkern.graph.fields import check_type
from hetkern.graph.indexing import MAX_NODES, whole_number
from hetkern.ops.checks import check_probability
from hetkern.ops.plain.draws import below, draw, key_of
from hetkern.sampling.checks import Ids, kernels_for, node_ids
from hetkern.sampling.walks import WalkGraph

MAX_VISITS = 4096
MAX_MOVES = 2**20
# Visits held at once: enough to fill a GPU, and few enough for a CPU's cache.
_GPU_CHUNK, _CPU_CHUNK = 1 << 26, 1 << 21

PerType = int | Mapping[str, int] | None


def restart_visits(
    walker: WalkGraph,
    starts: Ids,
    *,
    visits: int = 100,
    caps: PerType = None,
    restart: float = 0.5,
    max_moves: int | None = None,
    seed: int = 0,
    streams: Ids | None = None,
    backend: str | None = None,
) -> Tensor:
    """int32 [starts, visits]: the global ids that each start's walk records, in order, then -1.

    Before each move the walker returns to its start with probability `restart`, and always from a dead end. It then
    moves to a uniform neighbour, and records it unless it is the start. A row depends on the seed and its start only.

    Args:
        starts: global ids.
        visits: the walk ends when it has recorded this many.
        caps: the most visits to record of each type. Past its cap the walker moves on unrecorded.
        max_moves: the walk also ends after this many moves; by default ten for each visit.
        streams: for each start, which of the seed's random streams it draws from; by default its id. With these a
            node keeps its walk in a graph that numbers it otherwise.
    """
    starts = node_ids("starts", starts, walker.size, walker.device).int()
    streams = _streams(streams, starts).int()
    visits = whole_number("visits", visits, 1, MAX_VISITS)
    max_moves = 10 * visits if max_moves is None else whole_number("max_moves", max_moves, 1, MAX_MOVES)
    check_probability("restart", restart)
    caps = _per_type("caps", caps, dict.fromkeys(walker.types, visits))
    ops, key = kernels_for("walks", backend, walker.device), key_of("restart walks", seed)
    possible = min(visits, sum(caps[kind] for kind in walker.reachable))
    if not len(starts) or not possible:
        return starts.new_full((len(starts), visits), -1)
    graph = walker.indptr, walker.indices, walker.bounds
    room, threshold = starts.new_tensor(list(caps.values())), round(restart * 2**32)
    visited = ops.restart_walks(*graph, room, starts, streams, possible, max_moves, threshold, key)
    return visited if possible == visits else torch.nn.functional.pad(visited, (0, visits - possible), value=-1)


def restart_neighbours(
    walker: WalkGraph,
    starts: Ids | None = None,
    k: PerType = None,
    *,
    visits: int | None = None,
    caps: PerType | Literal["balanced"] = "balanced",
    restart: float = 0.5,
    max_moves: int | None = None,
    repeats: bool = False,
    seed: int = 0,
    streams: Ids | None = None,
    backend: str | None = None,
) -> dict[str, Tensor]:
    """For each type, int32 [starts, k]: its nodes that each start's walk visits most, numbered within the type.

    The most visited comes first, and among equals the one visited first. A row that has fewer ends in -1. The walks,
    and the arguments not listed here, are those of `restart_visits`.

    Args:
        starts: global ids; by default all nodes.
        k: one number, or one for each type. The default is 10, and 3 for a type with under a twentieth of the
            largest type's nodes. A type with 0 is left out.
        visits: by default four for each neighbour kept, and at least 100.
        caps: "balanced" shares out the visits in proportion to k, with 5 % to spare. None lifts the caps.
        repeats: fills a short row with random repeats of its nodes.
    """
    largest = max(walker.num_nodes.values(), default=0)
    k = _per_type("k", k, {kind: 10 if 20 * count >= largest else 3 for kind, count in walker.num_nodes.items()})
    total = max(1, sum(k[kind] for kind in walker.reachable))
    visits = whole_number("visits", min(max(100, 4 * total), MAX_VISITS) if visits is None else visits, 1, MAX_VISITS)
    if isinstance(caps, str):
        if caps != "balanced":
            raise ValueError(f"caps must be 'balanced', a number, a dict by type or None, got {caps!r}")
        caps = {kind: min(visits, math.ceil(1.05 * visits * k[kind] / total)) for kind in walker.types}
    if starts is None:
        starts = torch.arange(walker.size, device=walker.device)
    starts = node_ids("starts", starts, walker.size, walker.device)
    streams = _streams(streams, starts)
    columns = walker.bounds.new_tensor(list(itertools.accumulate(k.values(), initial=0)))
    table = columns.new_empty(len(starts), sum(k.values()))
    ops, rows = kernels_for("walks", backend, walker.device), (_CPU_CHUNK if table.is_cpu else _GPU_CHUNK) // visits
    walk = partial(restart_visits, visits=visits, caps=caps, restart=restart, max_moves=max_moves, seed=seed)
    for chunk, own, part in zip(starts.split(rows), streams.split(rows), table.split(rows), strict=True):
        visited = walk(walker, chunk, streams=own, backend=backend)
        if part.numel():
            ops.most_visited(visited, walker.bounds, columns, part)
    tables = {kind: own.contiguous() for kind, own in zip(k, table.split(list(k.values()), 1), strict=True) if k[kind]}
    if repeats:
        return {kind: _repeated(own, draw(key_of(f"repeats {kind}", seed), streams)) for kind, own in tables.items()}
    return tables


def _streams(streams: Ids | None, starts: Tensor) -> Tensor:
    if streams is None:
        return starts
    streams = node_ids("streams", streams, MAX_NODES, starts.device)
    if len(streams) != len(starts):
        raise ValueError(f"streams must have a number for each of the {len(starts)} starts, got {len(streams)}")
    return streams


def _per_type(name: str, given: PerType, defaults: dict[str, int]) -> dict[str, int]:
    """A number for each type, from one for all of them or a dict of those that differ from the default."""
    if given is None:
        return defaults
    if not isinstance(given, Mapping):
        return dict.fromkeys(defaults, whole_number(name, given, 0, MAX_VISITS))
    for kind in given:
        check_type(name, kind, defaults)
    return defaults | {kind: whole_number(f"{name}[{kind!r}]", count, 0, MAX_VISITS) for kind, count in given.items()}


def _repeated(table: Tensor, keys: Tensor) -> Tensor:
    slots, found = torch.arange(table.shape[1], device=table.device), table >= 0
    return torch.where(found, table, table.gather(1, below(draw(keys[:, None], slots), found.sum(1, keepdim=True))))
