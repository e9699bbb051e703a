"""Joins the sources of middle nodes as rows of bits, to cut overlapping bicliques on the GPU.

An item is a pair of int32: a destination and a rank. Its set is the sources of that destination's middle nodes up to
that rank. A program owns one part of a set, and programs that run together read the same part of every row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.graph.csr import Csr
from hetkern.kernels.launch import launchable
from hetkern.kernels.tiles import cdiv

# A part is 32 bytes for each thread of one warp.
SHAPE = {"WORDS": 256, "UNROLL": 4, "num_warps": 1}


def words_for(sources: int) -> int:
    """The length of a row of bits: a whole number of parts."""
    return cdiv(sources, 32 * SHAPE["WORDS"]) * SHAPE["WORDS"]


def packed(right: Csr) -> Tensor:
    """int32 [middle nodes, words]: a bit for each source."""
    bits = right.indices.new_zeros(right.num_rows, words_for(right.num_columns))
    with torch.cuda.device_of(bits):
        cover_pack_kernel[(right.num_rows,)](right.indptr, right.indices, bits, bits.shape[1], 128)
    return bits


def cover_count(left: Csr, ranks: Tensor, bits: Tensor, items: Tensor) -> Tensor:
    """int32 [items, parts]: the size of each part of each set."""
    counts = ranks.new_empty(items.shape[0], bits.shape[1] // SHAPE["WORDS"])
    with torch.cuda.device_of(bits):
        cover_count_kernel[(counts.numel(),)]((*left[:2], ranks, bits), items, counts, *counts.shape, **SHAPE)
    return counts


def cover_fill(left: Csr, ranks: Tensor, bits: Tensor, items: Tensor, above: Tensor, ptr: Tensor, out: Tensor) -> None:
    """Lists each set, less that of the item `above` it, in rising order. `ptr` has a place for each part."""
    shape = above.shape[0], bits.shape[1] // SHAPE["WORDS"]
    with torch.cuda.device_of(bits):
        cover_fill_kernel[(ptr.shape[0] - 1,)]((*left[:2], ranks, bits), items, above, ptr, out, *shape, **SHAPE)


@launchable(do_not_specialize=["words"])
def cover_pack_kernel(
    indptr: tl.tensor, indices: tl.tensor, bits: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr
) -> None:
    middle = tl.program_id(0).to(tl.int64)
    first, last = tl.load(indptr + middle), tl.load(indptr + middle + 1)
    while first < last:
        at = first + tl.arange(0, BLOCK)
        source = tl.load(indices + at, at < last, 0)
        tl.atomic_or(bits + middle * words + (source >> 5), 1 << (source & 31), at < last, sem="relaxed")
        first += BLOCK


@triton.jit
def joined(
    factors: tl.tuple,
    row: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    WORDS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """The sources that a destination's middle nodes up to rank `high` hold, and those up to `low` do not."""
    indptr, middles, ranks, bits = factors
    at, last = tl.load(indptr + row), tl.load(indptr + row + 1)
    every, held = tl.zeros([WORDS], tl.int32), tl.zeros([WORDS], tl.int32)
    while at < last:
        for u in tl.static_range(UNROLL):
            middle = tl.load(middles + tl.minimum(at + u, last - 1)).to(tl.int64)
            rank = tl.load(ranks + middle)
            words = tl.load(bits + (middle * parts + part) * WORDS + tl.arange(0, WORDS))
            every |= tl.where(rank <= high, words, 0)
            held |= tl.where(rank <= low, words, 0)
        at += UNROLL
    return (every & ~held).to(tl.uint32, bitcast=True)


@triton.jit
def bit_count(x: tl.tensor) -> tl.tensor:
    """The compiler makes one instruction of this, and the interpreter has no other way."""
    x -= (x >> 1) & 0x55555555
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@launchable(do_not_specialize=["count", "parts"])
def cover_count_kernel(
    factors: tl.tuple,
    items: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    WORDS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    item, part = tl.program_id(0) % count, tl.program_id(0) // count
    words = joined(factors, tl.load(items + 2 * item), -1, tl.load(items + 2 * item + 1), part, parts, WORDS, UNROLL)
    tl.store(counts + item * parts + part, tl.sum(bit_count(words)))


@launchable(do_not_specialize=["count", "parts"])
def cover_fill_kernel(
    factors: tl.tuple,
    items: tl.tensor,
    above: tl.tensor,
    ptr: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    WORDS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    item, part = tl.program_id(0) % count, tl.program_id(0) // count
    first = tl.load(ptr + item * parts + part)
    if first < tl.load(ptr + item * parts + part + 1):
        low, high = tl.load(items + 2 * tl.load(above + item) + 1), tl.load(items + 2 * item + 1)
        words = joined(factors, tl.load(items + 2 * item), low, high, part, parts, WORDS, UNROLL)
        sizes, source = bit_count(words), (part * WORDS + tl.arange(0, WORDS)) * 32
        place, left = tl.cumsum(sizes) - sizes, tl.max(sizes)
        while left > 0:
            tl.store(out + first + place, source + bit_count(words ^ (words - 1)) - 1, words != 0)  # its lowest bit
            words &= words - 1
            place += 1
            left -= 1
