"""Random walks in Triton. `hetkern.ops.plain.walks` says what they compute."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.kernels.draws import below, draw, neighbour_range, unsigned
from hetkern.kernels.launch import launchable

# A walk waits on memory at every move, so small programs that end early and many at once serve it best.
WALKERS = 32
# Visits that one program ranks, unless a single walk has more.
RANKED = 128


@launchable(do_not_specialize=["rows", "length", "key"])
def uniform_walks_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    starts: tl.tensor,
    walks: tl.tensor,
    rows: tl.int64,
    length: tl.int32,
    key: tl.int64,
    WALKERS: tl.constexpr,
) -> None:
    """A lane owns one walk."""
    row = tl.program_id(0).to(tl.int64) * WALKERS + tl.arange(0, WALKERS)
    keys = draw(unsigned(key), row)
    node = tl.load(starts + row, mask=row < rows, other=-1)
    tl.store(walks + row * length, node, mask=row < rows)
    move = 1
    while move < length:
        first, degree = neighbour_range(indptr, node, node >= 0)
        node = tl.load(indices + first + below(draw(keys, move), degree), mask=degree > 0, other=-1)
        tl.store(walks + row * length + move, node, mask=row < rows)
        move += 1


@launchable(do_not_specialize=["rows", "types", "visits", "max_moves", "threshold", "key"])
def restart_walks_kernel(
    indptr: tl.tensor,
    indices: tl.tensor,
    bounds: tl.tensor,
    caps: tl.tensor,
    starts: tl.tensor,
    streams: tl.tensor,
    visited: tl.tensor,
    rows: tl.int64,
    types: tl.int32,
    visits: tl.int32,
    max_moves: tl.int32,
    threshold: tl.int64,
    key: tl.int64,
    WALKERS: tl.constexpr,
    TYPES: tl.constexpr,
) -> None:
    """A lane owns one walk, and keeps what is left of each type's cap in registers. `visited` comes filled with -1."""
    row = tl.program_id(0).to(tl.int64) * WALKERS + tl.arange(0, WALKERS)
    kind = tl.arange(0, TYPES)[:, None]
    low = tl.load(bounds + kind, mask=kind < types, other=0)
    high = tl.load(bounds + kind + 1, mask=kind < types, other=0)
    room = tl.load(caps + kind, mask=kind < types, other=0) + tl.zeros([TYPES, WALKERS], tl.int32)
    start = tl.load(starts + row, mask=row < rows, other=0)
    start_first, start_degree = neighbour_range(indptr, start, row < rows)
    keys, node = draw(unsigned(key), tl.load(streams + row, mask=row < rows, other=0)), start
    recorded = tl.where(start_degree > 0, 0, visits)
    move = 0
    while (move < max_moves) & (tl.min(recorded) < visits):
        walking, bits = recorded < visits, draw(keys, move)
        first, degree = neighbour_range(indptr, node, walking & ((bits & 0xFFFFFFFF).to(tl.int64) >= threshold))
        first, degree = tl.where(degree > 0, first, start_first), tl.where(degree > 0, degree, start_degree)
        node = tl.load(indices + first + below(bits, degree), mask=walking, other=-1)
        visit = tl.where(node == start, -1, node)[None, :]
        taken = ((visit >= low) & (visit < high) & (room > 0)).to(tl.int32)
        records = tl.sum(taken, 0)
        tl.store(visited + row * visits + recorded, node, mask=records > 0)
        room, recorded, move = room - taken, recorded + records, move + 1


@launchable(do_not_specialize=["rows", "types", "visits", "width"])
def most_visited_kernel(
    visited: tl.tensor,
    bounds: tl.tensor,
    columns: tl.tensor,
    table: tl.tensor,
    rows: tl.int64,
    types: tl.int32,
    visits: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    VISITS: tl.constexpr,
) -> None:
    """A program owns ROWS walks. It counts by comparing every two visits, as they are only about a hundred."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    visited, place = visited + row * visits, tl.arange(0, VISITS)[None, :]
    nodes = tl.load(visited + place, mask=(row < rows) & (place < visits), other=-1)
    counts = tl.zeros_like(nodes)
    other = 0
    while other < visits:
        for step in tl.static_range(4):
            counts += nodes == tl.load(visited + other + step, mask=(row < rows) & (other + step < visits), other=-1)
        other += 4
    scores = counts * VISITS + (VISITS - 1 - place)
    kind = 0
    while kind < types:
        low, slot, end = tl.load(bounds + kind), tl.load(columns + kind), tl.load(columns + kind + 1)
        left = tl.where((nodes >= low) & (nodes < tl.load(bounds + kind + 1)), scores, 0)
        while slot < end:
            best = tl.max(left, 1, keep_dims=True)
            node = tl.load(visited + (VISITS - 1 - (best & (VISITS - 1))), mask=best > 0, other=-1)
            tl.store(table + row * width + slot, tl.where(best > 0, node - low, -1), mask=row < rows)
            left = tl.where(nodes == node, 0, left)
            slot += 1
        kind += 1


def uniform_walks(indptr: Tensor, indices: Tensor, starts: Tensor, length: int, key: int) -> Tensor:
    rows = len(starts)
    walks = starts.new_empty(rows, length)
    with torch.cuda.device_of(starts):
        uniform_walks_kernel[triton.cdiv(rows, WALKERS),](
            indptr, indices, starts, walks, rows=rows, length=length, key=key, WALKERS=WALKERS, num_warps=1
        )
    return walks


def restart_walks(
    indptr: Tensor,
    indices: Tensor,
    bounds: Tensor,
    caps: Tensor,
    starts: Tensor,
    streams: Tensor,
    visits: int,
    max_moves: int,
    threshold: int,
    key: int,
) -> Tensor:
    rows, types = len(starts), len(caps)
    visited = starts.new_full((rows, visits), -1)
    with torch.cuda.device_of(starts):
        restart_walks_kernel[triton.cdiv(rows, WALKERS),](
            *(indptr, indices, bounds, caps, starts, streams, visited),
            rows=rows,
            types=types,
            visits=visits,
            max_moves=max_moves,
            threshold=threshold,
            key=key,
            WALKERS=WALKERS,
            TYPES=triton.next_power_of_2(types),
            num_warps=1,
        )
    return visited


def most_visited(visited: Tensor, bounds: Tensor, columns: Tensor, table: Tensor) -> None:
    rows, visits = visited.shape
    padded = triton.next_power_of_2(visits)
    per_program = max(1, RANKED // padded)
    with torch.cuda.device_of(visited):
        most_visited_kernel[triton.cdiv(rows, per_program),](
            *(visited, bounds, columns, table),
            rows=rows,
            types=len(bounds) - 1,
            visits=visits,
            width=table.shape[1],
            ROWS=per_program,
            VISITS=padded,
            num_warps=max(1, padded // 512),
        )
