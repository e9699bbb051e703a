"""Sorts each biclique's columns by score, for each head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.graph.rows import Rows
from hetkern.graph.schedule import TILE

# Up to here, one launch that compares all pairs beats a radix sort's dozen launches. A merge sort by binary search
# loses to both.
MOST_COMPARISONS = 200_000_000


def sorted_columns(rows: Rows, scores: Tensor) -> Tensor:
    """int64 [heads * columns]: positions in a [heads, columns] table, by head, then biclique, then score."""
    tiles, heads = rows.tiles, scores.shape[1]
    columns = rows.indices.shape[0] - rows.num_explicit
    keys = torch.empty(heads * columns, dtype=torch.int64, device=scores.device)
    grid = (len(tiles.block) * heads,)
    blocks = len(tiles.tile_ptr) - 1
    biclique_keys_kernel[grid](
        tiles[:3], rows.indices[rows.num_explicit :], scores, keys, columns, blocks, heads, TILE, num_warps=1
    )
    if tiles.pairs * heads > MOST_COMPARISONS:
        return keys.sort(stable=True).indices
    order = torch.empty_like(keys)
    biclique_rank_kernel[grid](tiles[:3], keys, order, columns, heads, TILE, num_warps=4)
    return order


@triton.jit
def tile_of(tiles: tl.tuple, H: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """This program's head and biclique, the biclique's first and last column, and the tile's first."""
    tile_block, tile_ptr, ptr = tiles
    tile, head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    block = tl.load(tile_block + tile)
    first, last = tl.load(ptr + block), tl.load(ptr + block + 1)
    return head, block.to(tl.int64), first, last, first + (tile - tl.load(tile_ptr + block)) * TILE


@triton.jit(do_not_specialize=["columns", "blocks"], do_not_specialize_on_alignment=["indices"])
def biclique_keys_kernel(
    tiles: tl.tuple,
    indices: tl.tensor,
    scores: tl.tensor,
    keys: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    H: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A key is (head, biclique) * 2^32 plus an int32 that orders as the score does. A program owns a tile's head."""
    head, block, _, last, start = tile_of(tiles, H, TILE)
    at = start + tl.arange(0, TILE)
    node = tl.load(indices + at, at < last, 0).to(tl.int64)
    bits = tl.load(scores + node * H + head).to(tl.int32, bitcast=True)
    ordered = tl.minimum(bits ^ ((bits >> 31) & 0x7FFFFFFF), 0x7FFFFFFE)
    tl.store(keys + head * columns + at, ((head * blocks + block) << 32) + ordered, at < last)


@triton.jit(do_not_specialize=["columns"])
def biclique_rank_kernel(
    tiles: tl.tuple, keys: tl.tensor, order: tl.tensor, columns: tl.tensor, H: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Places each column of a tile after those of its biclique that are less, or equal and earlier."""
    head, _, first, last, start = tile_of(tiles, H, TILE)
    keys += head * columns
    k = tl.arange(0, TILE)
    own = tl.load(keys + start + k, start + k < last, 0x7FFFFFFF).to(tl.int32)
    before = ((own[None, :] == own[:, None]) & (k[None, :] < k[:, None])).to(tl.int32)
    other = first
    while other < last:
        theirs = tl.load(keys + other + k, other + k < last, 0x7FFFFFFF).to(tl.int32)
        before += (theirs[None, :] < (own + (other < start).to(tl.int32))[:, None]).to(tl.int32)
        other += TILE
    tl.store(order + head * columns + first + tl.sum(before, 1), head * columns + start + k, start + k < last)
