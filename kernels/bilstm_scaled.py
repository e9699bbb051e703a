"""Scaled rows: how `bilstm_mean` keeps gradients in float16, and their sums by node.

Float16 has TF32's precision in half the bytes, but not its range. So each row of a gradient is stored near
[-1, 1], beside one float32 scale. A scale of 0 marks a row that was never written, and must not be read.
"""

import triton
import triton.language as tl

from hetkern.kernels.launch import launchable

TINY = tl.constexpr(1e-36)  # the least scale; its inverse is finite


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """a @ b + total. A float32 operand, which must lie in float16's range, keeps 22 bits as two float16 parts."""
    if a.dtype == tl.float32:
        a_high, b_high = a.to(tl.float16), b.to(tl.float16)
        a_low, b_low = ((a - a_high) * 2048).to(tl.float16), ((b - b_high) * 2048).to(tl.float16)
        return tl.dot(a_high, b_high) + (total + tl.dot(a_low, b_high, tl.dot(a_high, b_low)) / 2048)
    else:
        return tl.dot(a, b, total)


@triton.jit
def sum_slots(
    d_gates: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    side: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    W: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([W], tl.float32)
    for start in tl.range(first, last, UNROLL):
        place = start + tl.arange(0, UNROLL)[:, None]
        at = tl.load(order + place, place < last, 0) * 2 + side
        scale = tl.load(scales + at, place < last, 0.0)
        values = tl.load(d_gates + at * W + tl.arange(0, W)[None, :], place < last, 0.0)
        total += tl.sum(tl.where(scale != 0, values * scale, 0.0), 0)
    return total


@launchable()
def sum_runs_kernel(
    d_gates: tl.tensor,  # [slots, 2, W], scaled
    scales: tl.tensor,  # [slots, 2]
    order: tl.tensor,  # [slots]: the slots, sorted by node
    ordered: tl.tensor,  # [slots]: their nodes
    runs: tl.tensor,  # [slots // RUN, 2, W]
    W: tl.constexpr,
    RUN: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Sums each run of RUN sorted slots that belongs to one node, which spreads a hub over many programs."""
    at = tl.program_id(0).to(tl.int64)
    first = at // 2 * RUN
    node = tl.load(ordered + first)
    if (node >= 0) & (node == tl.load(ordered + first + RUN - 1)):
        total = sum_slots(d_gates, scales, order, at % 2, first, first + RUN, W, UNROLL)
        tl.store(runs + at * W + tl.arange(0, W), total)


@launchable()
def sum_by_node_kernel(
    d_gates: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    ptr: tl.tensor,  # [nodes + 1]: where each node's slots start in `order`
    runs: tl.tensor,
    d_pre: tl.tensor,  # [nodes, 2, W], scaled
    node_scales: tl.tensor,  # [nodes, 2]
    W: tl.constexpr,
    RUN: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """One program sums one side of one node: its whole runs, and the slots before and after them."""
    at, w = tl.program_id(0).to(tl.int64), tl.arange(0, W)
    side, first, last = at % 2, tl.load(ptr + at // 2), tl.load(ptr + at // 2 + 1)
    first_run, last_run = tl.cdiv(first, RUN), last // RUN
    head = tl.where(first_run < last_run, first_run * RUN, last)
    total = sum_slots(d_gates, scales, order, side, first, head, W, UNROLL)
    if first_run < last_run:
        for start in tl.range(first_run, last_run, UNROLL):
            run = start + tl.arange(0, UNROLL)[:, None]
            total += tl.sum(tl.load(runs + (run * 2 + side) * W + w[None, :], run < last_run, 0.0), 0)
        total += sum_slots(d_gates, scales, order, side, last_run * RUN, last, W, UNROLL)
    scale = tl.maximum(tl.max(tl.abs(total)), TINY)
    tl.store(d_pre + at * W + w, total * (1 / scale), first < last)
    tl.store(node_scales + at, tl.where(first < last, scale, 0.0))
