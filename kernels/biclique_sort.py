"""Sorts each biclique's columns by score, for each head.

A merge sort in which every key finds its own place by counting the smaller ones. It takes three launches for
bicliques of up to 16,384 columns, where a radix sort of the same 64-bit keys takes a dozen.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.graph.rows import Rows
from hetkern.graph.schedule import TILE

_RUNS_MERGED = 16
_ABOVE_ALL = tl.constexpr(2**63 - 1)


def sorted_columns(rows: Rows, scores: Tensor) -> Tensor:
    """int64 [heads, columns]: keys by biclique, then score. A key's low 32 bits are a place in its biclique."""
    tiles, heads, indices = rows.tiles, scores.shape[1], rows.indices[rows.num_explicit :]
    grid, columns = (len(tiles.block) * heads,), len(indices)
    keys, spare = torch.empty(2, heads, columns, dtype=torch.int64, device=scores.device)
    biclique_sort_kernel[grid](tiles[:3], indices, scores, keys, columns, heads, TILE, num_warps=2)
    run = TILE
    while run < tiles.most_columns:
        biclique_merge_kernel[grid](tiles[:3], keys, spare, columns, run, heads, TILE, _RUNS_MERGED, num_warps=2)
        keys, spare, run = spare, keys, run * _RUNS_MERGED
    return keys


@triton.jit
def tile_of(tiles: tl.tuple, H: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's head and biclique, the biclique's first and last column, and the tile's first."""
    tile_block, tile_ptr, ptr = tiles
    tile, head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    block = tl.load(tile_block + tile)
    first, last = tl.load(ptr + block), tl.load(ptr + block + 1)
    return head, block.to(tl.int64), first, last, first + (tile - tl.load(tile_ptr + block)) * TILE


@triton.jit(do_not_specialize=["columns"], do_not_specialize_on_alignment=["indices", "keys"])
def biclique_sort_kernel(
    tiles: tl.tuple,
    indices: tl.tensor,
    scores: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    H: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Makes and sorts the keys of one head of one tile. A key's high half is an int32 that orders as its score does."""
    head, _, first, last, start = tile_of(tiles, H, TILE)
    at = start + tl.arange(0, TILE)
    node = tl.load(indices + at, at < last, 0).to(tl.int64)
    bits = tl.load(scores + node * H + head).to(tl.int32, bitcast=True)
    key = tl.where(at < last, ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) + (at - first), _ABOVE_ALL)
    smaller = tl.sum((key[:, None] < key[None, :]).to(tl.int32), 0)
    tl.store(keys + head * columns + start + smaller, key, at < last)


@triton.jit(do_not_specialize=["columns", "run"], do_not_specialize_on_alignment=["keys", "merged"])
def biclique_merge_kernel(
    tiles: tl.tuple,
    keys: tl.tensor,
    merged: tl.tensor,
    columns: tl.tensor,
    run: tl.tensor,
    H: tl.constexpr,
    TILE: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """Merges every RUNS sorted runs of `run` keys, a power of two. A program places one head of one tile."""
    head, _, first, last, start = tile_of(tiles, H, TILE)
    keys += head * columns
    group = start - (start - first) % (run.to(tl.int64) * RUNS)
    at = start + tl.arange(0, TILE)
    key = tl.load(keys + at, at < last, 0)
    others = group + tl.arange(0, RUNS)[:, None].to(tl.int64) * run
    sizes = tl.minimum(tl.maximum(last - others, 0), run).to(tl.int32)
    smaller, step = tl.zeros([RUNS, TILE], tl.int32), run
    while step > 0:
        probe = tl.load(keys + others + (smaller + step - 1), step <= sizes - smaller, _ABOVE_ALL)
        smaller += tl.where(probe < key[None, :], step, 0)
        step //= 2
    tl.store(merged + head * columns + group + tl.sum(smaller, 0), key, at < last)
