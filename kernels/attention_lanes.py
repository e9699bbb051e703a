"""What attention's kernels share.

A lane is one thread. It owns VEC features (16 bytes, where the width allows) of one head of one item, and PARTS
lanes share a head. Vectors are [LANES, VEC] blocks and scalars [LANES, 1], both with one line a thread, so Triton
never moves either between threads inside a loop. The lanes of a head all compute its scalars, and all store them.
Every load of an idle lane is masked, so that a NaN reaches only the rows that have it as a neighbour.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from hetkern.kernels.tiles import cdiv

# A row's top score is never lower, so that scores of -inf get weight 0 and not NaN.
LOWEST_TOP = tl.constexpr(torch.finfo(torch.float32).min)


@functools.cache
def lane_shape(heads: int, width: int, itemsize: int = 4, warps: int = 4) -> dict[str, Any]:
    """The launch arguments for features of this shape. A head is never split between programs."""
    padded = triton.next_power_of_2(width)
    vector = max(math.gcd(width, 16 // itemsize), padded // 512)
    warps = max(warps, padded // vector // 32)
    return {"H": heads, "D": width, "PARTS": padded // vector, "VEC": vector, "LANES": 32 * warps, "num_warps": warps}


def lane_grid(count: int, shape: dict[str, Any]) -> tuple[int]:
    return (cdiv(count * shape["H"] * shape["PARTS"], shape["LANES"]),)


@triton.jit
def lanes(count: tl.tensor, H: tl.constexpr, PARTS: tl.constexpr, VEC: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Each lane's item, head and features, and whether the item exists."""
    thread = tl.arange(0, LANES)[:, None]
    pair = tl.program_id(0).to(tl.int64) * (LANES // PARTS) + thread // PARTS
    return pair // H, (pair % H).to(tl.int32), thread % PARTS * VEC + tl.arange(0, VEC)[None, :], pair // H < count


@triton.jit
def load_lines(table: tl.tensor, line: tl.tensor, d: tl.tensor, live: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Features d of these lines of a [..., D] tensor."""
    return tl.load(table + d + line * D, live & (d < D) if D & (D - 1) else live, 0.0).to(tl.float32)


@triton.jit
def store_lines(
    table: tl.tensor, line: tl.tensor, d: tl.tensor, x: tl.tensor, live: tl.tensor, D: tl.constexpr
) -> None:
    tl.store(table + d + line * D, x, live & (d < D) if D & (D - 1) else live)


@triton.jit
def head_sum(x: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """The sum over a head's features, for each of its lanes."""
    parts = tl.reshape(tl.sum(x, 1), [x.shape[0] // PARTS, PARTS])
    return tl.reshape(tl.broadcast_to(tl.sum(parts, 1, keep_dims=True), parts.shape), [x.shape[0], 1])


@triton.jit
def segments(schedule: tl.tuple, item: tl.tensor, ok: tl.tensor) -> tl.tuple:
    """Each lane's row, first place, length and scratch slot. A schedule of CSR pointers alone takes whole rows."""
    rows, starts, lengths, slots = schedule
    start = tl.load(starts + item, ok, 0)
    if rows is None:
        row, length, slot = item, (tl.load(starts + item + 1, ok, 0) - start).to(tl.int32), item * 0 - 1
    else:
        row, length = tl.load(rows + item, ok, 0).to(tl.int64), tl.load(lengths + item, ok, 0)
        slot = tl.load(slots + item, ok, 0).to(tl.int64)
    return row, start, length, slot


@triton.jit
def columns(indices: tl.tensor, first: tl.tensor, length: tl.tensor, UNROLL: tl.constexpr) -> tl.tuple:
    """The next UNROLL columns of each lane; -1 past its end."""
    loaded: tl.tuple = ()
    for u in tl.static_range(UNROLL):
        loaded += (tl.load(indices + first + u, first + u < length, -1),)
    return loaded


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Two instructions: tl.exp spends three more on denormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def leaky_relu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """A choice, so that the product cannot fuse with the subtraction of the top score: see csrc/attention.h."""
    return tl.where(x > 0, x, x * slope)


@triton.jit
def dropout_keys(
    seed: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    salts: tl.tensor,
    item: tl.tensor,
    ok: tl.tensor,
    BACKWARD: tl.constexpr,
) -> tl.tuple:
    """The lane's part of its edges' keys, and the multipliers of a column and of a salt."""
    by_row, by_column = tl.load(seed + BACKWARD) | 1, tl.load(seed + 1 - BACKWARD) | 1
    by_salt = tl.load(seed + 3) | 1
    key = row.to(tl.int32) * by_row + head * (tl.load(seed + 2) | 1) + tl.load(seed + 4)
    if salts is not None:
        key += tl.load(salts + item, ok, 0) * by_salt
    return key, by_column, by_salt


@triton.jit
def kept(keys: tl.tuple, column: tl.tensor, salts: tl.tensor, place: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The dropout mask, bit for bit that of `kept` in hetkern/ops/plain/attention.py."""
    key, by_column, by_salt = keys
    key += column * by_column
    if salts is not None:
        key += tl.load(salts + place, column >= 0, 0) * by_salt
    x = key.to(tl.uint32, bitcast=True)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x.to(tl.int32, bitcast=True) >= threshold
