"""What the dense kernels around attention share. A tile is ROWS consecutive nodes.

A launch has a bounded number of programs, which take tiles in turn. Sums over nodes, such as the gradients of
parameters, go to a row of `partial` that belongs to one program, and torch then adds up the rows. No two programs
add to one place, so results repeat bit for bit.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.graph.indexing import sent
from hetkern.ops.capture_cache import CaptureCache

_listings = CaptureCache(limit=256)


def listing(key: Hashable, device: torch.device, make: Callable[[], list[int]]) -> Tensor:
    """These numbers as int64 on the device, made once for each key."""
    return _listings.get((key, device), device, lambda: sent(make(), device))


def padded(size: int, least: int = 16) -> int:
    """The next power of two. `tl.dot` needs at least 16."""
    return max(least, 1 << (size - 1).bit_length())


def cdiv(size: int, part: int) -> int:
    return -(-size // part)


@functools.cache
def _card(device: torch.device) -> tuple[int, int]:
    """The major compute capability and the number of multiprocessors."""
    if device.type != "cuda":
        return 9, 1
    card = torch.cuda.get_device_properties(device)
    return card.major, card.multi_processor_count


def processors(device: torch.device) -> int:
    return _card(device)[1]


def programs(tiles: int, device: torch.device, each: int) -> int:
    """How many programs share these tiles, at up to `each` on a multiprocessor."""
    return max(1, min(tiles, each * processors(device)))


def precision(dtype: torch.dtype) -> str:
    """Three TF32 products are as accurate as one in float32. One will do for a half result, or where torch allows."""
    return "tf32" if dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def linear_shape(like: Tensor, units: int, backward: bool) -> dict[str, Any]:
    """Launch arguments of a kernel that runs `linear` on tiles of these [nodes, W] rows, BLOCK units at a time.

    They are the largest that stay in registers. The backward pass holds three products, each in two parts, and
    before Hopper their factors are in registers too.
    """
    width = padded(like.shape[1])
    rows = block = min(64, 4096 // width)
    if backward:
        block = min(block, 32)
        rows = rows if _card(like.device)[0] >= 9 else block
    sizes = {"W": like.shape[1], "WP": width, "ROWS": rows, "UNITS": units, "BLOCK": min(padded(units), block)}
    return sizes | {"PRECISION": precision(like.dtype), "num_warps": 4, "num_stages": 1}


def new_partial(rows: int, sizes: list[int], like: Tensor) -> Tensor:
    """Uninitialised rows with room for sums of these sizes, each 64-byte aligned. Fewer if they would pass 256 MiB."""
    size = sum(map(_aligned, sizes))
    return like.new_empty(max(1, min(rows, 2**26 // size)), size, dtype=torch.float32)


def totals(partial: Tensor, sizes: list[int]) -> list[Tensor]:
    """The flat sums that `new_partial` made room for."""
    parts = partial.sum(0).split(list(map(_aligned, sizes)))
    return [part if part.shape[0] == size else part[:size] for part, size in zip(parts, sizes, strict=True)]


def _aligned(size: int) -> int:
    return cdiv(size, 16) * 16


@triton.jit
def own_row(partial: tl.tensor, size: tl.tensor) -> tl.tensor:
    """This program's row of `partial`, cleared."""
    row = partial + tl.program_id(0).to(tl.int64) * size
    for first in tl.range(0, size, 1024):
        at = first + tl.arange(0, 1024)
        tl.store(row + at, 0.0, at < size)
    tl.debug_barrier()
    return row


@triton.jit
def add_to(places: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Adds to the program's own row. An atomic does so without waiting for the old value."""
    tl.atomic_add(places, values, mask, sem="relaxed", scope="cta")


@triton.jit
def own_first_tile(tiles_before: tl.tensor) -> tl.tensor:
    """This program's first tile in a run of tiles, where the turns carry on from the runs before."""
    count = tl.num_programs(0)
    return (tl.program_id(0) + count - tiles_before.to(tl.int32) % count) % count


@triton.jit
def load_rows(table: tl.tensor, row: tl.tensor, live: tl.tensor, W: tl.constexpr, WP: tl.constexpr) -> tl.tensor:
    """float32 [rows, WP]: these rows of a [..., W] tensor, and 0 elsewhere."""
    column = tl.arange(0, WP)[None, :]
    return tl.load(table + row[:, None] * W + column, live[:, None] & (column < W), 0.0).to(tl.float32)


@triton.jit
def store_rows(table: tl.tensor, row: tl.tensor, values: tl.tensor, live: tl.tensor, W: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(table + row[:, None] * W + column, values, live[:, None] & (column < W))


@triton.jit
def linear(
    z: tl.tensor, layer: tl.tuple, unit: tl.tensor, UNITS: tl.constexpr, W: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """z @ weight.T + bias at these units of a layer (weight [UNITS, W], bias), and their rows of the weight."""
    weight = load_rows(layer[0], unit, unit < UNITS, W, z.shape[1])
    bias = tl.load(layer[1] + unit, unit < UNITS, 0.0).to(tl.float32)
    return tl.dot(z, tl.trans(weight), input_precision=PRECISION) + bias[None, :], weight


@triton.jit
def add_linear_gradients(
    row: tl.tensor,
    d_out: tl.tensor,
    z: tl.tensor,
    unit: tl.tensor,
    UNITS: tl.constexpr,
    W: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Adds the gradients of `linear`'s weight and bias to the first two sums of the program's row."""
    column = tl.arange(0, z.shape[1])[None, :]
    d_weight = tl.dot(tl.trans(d_out), z, input_precision=PRECISION)
    add_to(row + unit[:, None] * W + column, d_weight, (unit[:, None] < UNITS) & (column < W))
    add_to(row + (UNITS * W + 15) // 16 * 16 + unit, tl.sum(d_out, 0), unit < UNITS)
