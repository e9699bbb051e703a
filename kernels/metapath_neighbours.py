"""Meta-path neighbours in Triton. `hetkern.ops.plain.metapath_neighbours` says what it computes."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from hetkern.kernels.draws import draw, neighbour_range, shuffled, unsigned
from hetkern.kernels.launch import launchable
from hetkern.kernels.tiles import cdiv

# Walkers in one program, unless a single seed has more.
LANES = 32


@launchable(do_not_specialize=["rows", "fanout", "walkers", "key"], do_not_specialize_on_alignment=["seeds"])
def metapath_neighbours_kernel(
    indptrs: tl.tuple,
    indices: tl.tuple,
    seeds: tl.tensor,
    found: tl.tensor,
    rows: tl.int64,
    fanout: tl.int32,
    walkers: tl.int32,
    key: tl.int64,
    SELF_LOOPS: tl.constexpr,
    ROWS: tl.constexpr,
    WALKERS: tl.constexpr,
) -> None:
    """A program owns ROWS seeds, and a lane one walker. A slot takes the first end left and strikes out its copies."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, WALKERS)[None, :]
    seed = tl.load(seeds + row, mask=row < rows, other=-1).to(tl.int32)
    node = tl.where(lane < walkers, seed, -1)
    rank, keys = lane + tl.zeros_like(node), unsigned(key)
    for hop in tl.static_range(len(indptrs)):
        keys = draw(keys, node)
        first, degree = neighbour_range(indptrs[hop], node, node >= 0)
        choices = tl.maximum(degree, 1)
        node = tl.load(indices[hop] + first + shuffled(keys, rank % choices, choices), mask=degree > 0, other=-1)
        rank //= choices
    slot = 0
    if SELF_LOOPS:
        tl.store(found + row * fanout, seed, mask=row < rows)
        node, slot = tl.where(node == seed, -1, node), 1
    while slot < fanout:
        earliest = tl.min(tl.where(node >= 0, lane, WALKERS), 1, keep_dims=True)
        chosen = tl.max(tl.where(lane == earliest, node, -1), 1, keep_dims=True)
        tl.store(found + row * fanout + slot, chosen, mask=row < rows)
        node, slot = tl.where(node == chosen, -1, node), slot + 1


def metapath_neighbours(
    indptrs: Sequence[Tensor],
    indices: Sequence[Tensor],
    seeds: Tensor,
    fanout: int,
    walkers: int,
    self_loops: bool,
    key: int,
) -> Tensor:
    rows, padded = seeds.shape[0], 1 << (walkers - 1).bit_length()
    per_program = max(1, LANES // padded)
    found = seeds.new_empty(rows, fanout, dtype=torch.int32)
    with torch.cuda.device_of(seeds):
        metapath_neighbours_kernel[cdiv(rows, per_program),](
            *(tuple(indptrs), tuple(indices), seeds, found),
            rows=rows,
            fanout=fanout,
            walkers=walkers,
            key=key,
            SELF_LOOPS=self_loops,
            ROWS=per_program,
            WALKERS=padded,
            num_warps=max(1, padded // 256),
        )
    return found
