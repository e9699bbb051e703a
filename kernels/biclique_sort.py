"""Sorts each biclique's columns by score, for each head.

Small bicliques compare all pairs. In large ones a sample is sorted first and cuts the columns into buckets, within
which all pairs are compared. A key is a score above a column's place, so no two tie: equal scores spread over
buckets too, and the result does not depend on the order in which atomic additions fill them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.graph.schedule import STRIDE, TILE, Tiles
from hetkern.kernels.launch import launchable
from hetkern.kernels.tiles import cdiv

# Up to here all pairs are compared, which takes two launches. Buckets take six more.
MOST_COMPARISONS = 60_000_000
# Both loops wait on loads, so each keeps several in flight.
RANK = {"OWN": 16, "WIDE": 64, "UNROLL": 8, "num_warps": 2}
BUCKET = {"LANES": 128, "UNROLL": 8, "num_warps": 4}


def sorted_keys(tiles: Tiles, scores: Tensor) -> Tensor:
    """int64 [heads, columns], by biclique and then by score. The low 32 bits are a place in `tiles.nodes`."""
    heads, columns = scores.shape[1], tiles.nodes.shape[0]
    programs, keys = tiles.block.shape[0] * heads, scores.new_empty(heads, columns, dtype=torch.int64)
    if tiles.pairs * heads <= MOST_COMPARISONS or tiles.pairs <= columns * STRIDE:
        values = torch.empty_like(keys, dtype=torch.int32)
        biclique_values_kernel[(programs,)](tiles.tables, scores, values, columns, heads, TILE, num_warps=2)
        biclique_rank_kernel[programs, TILE // RANK["OWN"]](tiles.tables, values, keys, columns, heads, TILE, **RANK)
        return keys
    splitters = sorted_keys(tiles.sample, scores)
    counts, tickets, grouped, buckets = torch.zeros_like(splitters), *keys.new_empty(3, heads * columns)
    sample = tiles.sample.ptr, splitters, counts
    biclique_bucket_kernel[(programs,)](
        tiles.tables, scores, sample, keys, tickets, columns, counts.shape[1], heads, TILE, STRIDE, num_warps=2
    )
    ends, count = counts.view(-1).cumsum(0), heads * columns
    biclique_group_kernel[(cdiv(count, 256),)](keys, tickets, ends, grouped, buckets, count, 256)
    biclique_settle_kernel[(cdiv(count, BUCKET["LANES"]),)](grouped, buckets, ends, keys, count, **BUCKET)
    return keys


@triton.jit
def tile_of(tiles: tl.tuple, H: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's head and biclique, the biclique's first and last column, and the tile's first."""
    tile_block, tile_ptr, ptr, _nodes = tiles
    tile, head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    block = tl.load(tile_block + tile)
    first, last = tl.load(ptr + block), tl.load(ptr + block + 1)
    return head, block.to(tl.int64), first, last, first + (tile - tl.load(tile_ptr + block)) * TILE


@triton.jit
def count_up_to(table: tl.tensor, size: tl.tensor, value: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """For each lane, how many of the `size` rising elements at `table` are at most `value`."""
    count, step = tl.zeros(value.shape, tl.int32), 1
    while step <= longest // 2:
        step *= 2
    while step > 0:
        probe = tl.load(table + count + step - 1, step <= size - count, 0)
        count += tl.where((step <= size - count) & (probe <= value), step, 0)
        step //= 2
    return count


@triton.jit
def ordered(tiles: tl.tuple, scores: tl.tensor, at: tl.tensor, live: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """An int32 above the least one that orders as the column's score does. `scores` points at a head."""
    bits = tl.load(scores + tl.load(tiles[3] + at, live, 0).to(tl.int64) * H).to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), -0x7FFFFFFF)


@triton.jit
def score_of(key: tl.tensor) -> tl.tensor:
    bits = (key >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@launchable(do_not_specialize=["columns"])
def biclique_values_kernel(
    tiles: tl.tuple, scores: tl.tensor, values: tl.tensor, columns: tl.tensor, H: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Gathers the scores that all pairs will read. A program owns one head of a tile."""
    head, _, _, last, start = tile_of(tiles, H, TILE)
    at = start + tl.arange(0, TILE)
    tl.store(values + head * columns + at, ordered(tiles, scores + head, at, at < last, H), at < last)


@launchable(do_not_specialize=["columns"])
def biclique_rank_kernel(
    tiles: tl.tuple,
    values: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    H: tl.constexpr,
    TILE: tl.constexpr,
    OWN: tl.constexpr,
    WIDE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Places each of a program's OWN columns after those of its biclique that are less, or equal and earlier."""
    head, _, first, last, start = tile_of(tiles, H, TILE)
    values += head * columns + first
    size, begin = (last - first).to(tl.int32), (start - first).to(tl.int32) + tl.program_id(1) * OWN
    if begin < size:
        mine, k = begin + tl.arange(0, OWN)[:, None], tl.arange(0, WIDE)[None, :]
        own, near = tl.load(values + mine, mine < size, 0), tl.load(values + begin + k, begin + k < size, 0)
        before, done = ((near == own) & (begin + k < mine)).to(tl.int32), 0
        while done < size:
            batch: tl.tuple = ()
            for u in tl.static_range(UNROLL):
                other = done + u * WIDE + k
                batch += (tl.load(values + other, other < size, 0x7FFFFFFF) - (other < begin).to(tl.int32),)
            for u in tl.static_range(UNROLL):
                before += (batch[u] < own).to(tl.int32)
            done += UNROLL * WIDE
        place = head * columns + first + tl.sum(before, 1, keep_dims=True)
        tl.store(keys + place, (own.to(tl.int64) << 32) + first + mine, mine < size)


@launchable(do_not_specialize=["columns", "samples"])
def biclique_bucket_kernel(
    tiles: tl.tuple,
    scores: tl.tensor,
    sample: tl.tuple,
    keys: tl.tensor,
    tickets: tl.tensor,
    columns: tl.tensor,
    samples: tl.tensor,
    H: tl.constexpr,
    TILE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Gives each column its key, and a ticket: its bucket * 2^32 plus a place there. A program owns a tile's head."""
    ptr, splitters, counts = sample
    head, block, first, last, start = tile_of(tiles, H, TILE)
    at, lowest = start + tl.arange(0, TILE), tl.load(ptr + block)
    size, row = (tl.load(ptr + block + 1) - lowest - 1).to(tl.int32), head * samples + lowest
    high = ordered(tiles, scores + head, at, at < last, H).to(tl.int64) << 32
    bucket = row + count_up_to(splitters + row, size, high + lowest + (at - first) // STRIDE, size)
    place = tl.atomic_add(counts + bucket, 1, at < last, sem="relaxed")
    tl.store(keys + head * columns + at, high + at, at < last)
    tl.store(tickets + head * columns + at, (bucket << 32) + place, at < last)


@launchable(do_not_specialize=["count"])
def biclique_group_kernel(
    keys: tl.tensor,
    tickets: tl.tensor,
    ends: tl.tensor,
    grouped: tl.tensor,
    buckets: tl.tensor,
    count: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """Moves each key to its bucket."""
    at = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    ticket = tl.load(tickets + at, at < count, 0)
    place = tl.load(ends + (ticket >> 32)) - 1 - ticket.to(tl.int32)
    tl.store(grouped + place, tl.load(keys + at, at < count), at < count)
    tl.store(buckets + place, ticket >> 32, at < count)


@launchable(do_not_specialize=["count"])
def biclique_settle_kernel(
    grouped: tl.tensor,
    buckets: tl.tensor,
    ends: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Places each key after the lesser ones of its bucket."""
    at = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    key, bucket = tl.load(grouped + at, at < count, 0), tl.load(buckets + at, at < count, 0)
    first = tl.load(ends + bucket - 1, bucket > 0, 0)
    size = (tl.load(ends + bucket, at < count, 0) - first).to(tl.int32)
    before, done, longest = tl.zeros_like(size), 0, tl.max(size)
    while done < longest:
        for u in tl.static_range(UNROLL):
            before += (tl.load(grouped + first + done + u, done + u < size, key) < key).to(tl.int32)
        done += UNROLL
    tl.store(keys + first + before, key, at < count)
