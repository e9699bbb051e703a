"""The attention scores of all the paths of a layer, in one launch each way.

Both kernels load a tile of a table once and then visit each path that reads it. They follow a listing of int64:

    for each table: its first row, its rows, the tiles before it, and where its uses as a source, its uses as a
                    destination and its uses end in the listing
    for each use:   the path, the rows that it reads, and their first place among the path's results
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hetkern.kernels.launch import launchable
from hetkern.kernels.tiles import add_to, cdiv, listing, new_partial, own_first_tile, own_row, padded, programs, totals
from hetkern.ops.paths import Wiring


@triton.jit
def _cells(H: tl.constexpr, D: tl.constexpr, HP: tl.constexpr, DP: tl.constexpr) -> tl.tuple:
    """The offsets within a row and their mask, both [1, HP, DP]."""
    head, d = tl.arange(0, HP)[None, :, None], tl.arange(0, DP)[None, None, :]
    return head * D + d, (head < H) & (d < D)


@triton.jit
def _three(numbers: tl.tensor) -> tl.tuple:
    return tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)


@launchable(do_not_specialize=["tables"])
def path_scores_fwd_kernel(
    h: tl.tensor,  # [rows, H, D]
    atts: tl.tuple,  # att_src, att_dst: [paths, H, D]
    listed: tl.tensor,
    sources: tl.tensor,  # [sources of all paths, H, D], or None where that is h
    scores: tl.tuple,  # s_src, s_dst: [..., H]
    tables: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    HP: tl.constexpr,
    DP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """s[row, head] = h[row, head] . att[path, head]."""
    cell, real = _cells(H, D, HP, DP)
    head = tl.arange(0, HP)[None, :, None]
    for table in tl.range(0, tables):
        first, count, before = _three(listed + 6 * table)
        uses = _three(listed + 6 * table + 3)
        for tile in tl.range(own_first_tile(before), tl.cdiv(count, ROWS), tl.num_programs(0)):
            row = tile * ROWS + tl.arange(0, ROWS)[:, None, None]
            rows = tl.load(h + (first + row) * (H * D) + cell, (row < count) & real, 0.0)
            for side in tl.static_range(2):
                for use in tl.range(uses[side], uses[side + 1], 3):
                    path, read, place = _three(listed + use)
                    att = tl.load(atts[side] + path * (H * D) + cell, real, 0.0).to(tl.float32)
                    score = tl.sum(rows.to(tl.float32) * att, 2, keep_dims=True)
                    tl.store(scores[side] + (place + row) * H + head, score, (row < read) & (head < H))
                    if side == 0 and sources is not None:
                        tl.store(sources + (place + row) * (H * D) + cell, rows, (row < read) & real)


@launchable(do_not_specialize=["tables", "paths"])
def path_scores_bwd_kernel(
    d_sources: tl.tensor,
    d_scores: tl.tuple,
    h: tl.tensor,
    atts: tl.tuple,
    listed: tl.tensor,
    d_h: tl.tensor,
    partial: tl.tensor,  # [programs, size]: the gradients of att_src and att_dst, as [2, paths, H, D]
    size: tl.tensor,
    tables: tl.tensor,
    paths: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    HP: tl.constexpr,
    DP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """d_h = the sum over uses of d_sources + d_s * att, and d_att = the sum over rows of d_s * h."""
    own = own_row(partial, size)
    cell, real = _cells(H, D, HP, DP)
    head = tl.arange(0, HP)[None, :, None]
    for table in tl.range(0, tables):
        first, count, before = _three(listed + 6 * table)
        uses = _three(listed + 6 * table + 3)
        for tile in tl.range(own_first_tile(before), tl.cdiv(count, ROWS), tl.num_programs(0)):
            row = tile * ROWS + tl.arange(0, ROWS)[:, None, None]
            rows = tl.load(h + (first + row) * (H * D) + cell, (row < count) & real, 0.0).to(tl.float32)
            d_rows = tl.zeros_like(rows)
            for side in tl.static_range(2):
                for use in tl.range(uses[side], uses[side + 1], 3):
                    path, read, place = _three(listed + use)
                    att = tl.load(atts[side] + path * (H * D) + cell, real, 0.0).to(tl.float32)
                    d_score = tl.load(d_scores[side] + (place + row) * H + head, (row < read) & (head < H), 0.0)
                    if side == 0:
                        d_rows += tl.load(d_sources + (place + row) * (H * D) + cell, (row < read) & real, 0.0)
                    d_rows += d_score * att
                    d_att = tl.sum(tl.where(row < read, d_score * rows, 0.0), 0, keep_dims=True)
                    add_to(own + (side * paths + path) * (H * D) + cell, d_att, real)
            tl.store(d_h + (first + row) * (H * D) + cell, d_rows, (row < count) & real)


def path_scores_fwd(h: Tensor, att_src: Tensor, att_dst: Tensor, wiring: Wiring) -> tuple[Any, Any]:
    (tiles, shape), num_src = _launch(h, wiring), sum(wiring.sizes[table] for table in wiring.sources)
    listed = listing((wiring, shape["ROWS"]), h.device, lambda: _list(wiring, shape["ROWS"]))
    sources = h.new_empty(num_src, *h.shape[1:]) if wiring.copies_sources else None
    scores = tuple(h.new_empty(rows, h.shape[1], dtype=torch.float32) for rows in (num_src, sum(wiring.num_dst)))
    with torch.cuda.device_of(h):
        path_scores_fwd_kernel[(programs(tiles, h.device, each=16),)](
            h, (att_src.contiguous(), att_dst.contiguous()), listed, sources, scores, len(wiring.sizes), **shape
        )
    return (h if sources is None else sources, *scores), (listed,)


def path_scores_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Any, h: Tensor, att_src: Tensor, att_dst: Tensor, wiring: Wiring
) -> tuple[Tensor, ...]:
    (tiles, shape), sizes = _launch(h, wiring), [2 * att_src.numel()]
    d_h, partial = torch.empty_like(h), new_partial(programs(tiles, h.device, each=4), sizes, h)
    with torch.cuda.device_of(h):
        path_scores_bwd_kernel[(partial.shape[0],)](
            grads[0],
            (grads[1], grads[2]),
            h,
            (att_src.contiguous(), att_dst.contiguous()),
            kept[0],
            d_h,
            partial,
            partial.shape[1],
            len(wiring.sizes),
            len(wiring.sources),
            **shape,
        )
    return d_h, *totals(partial, sizes)[0].view(2, *att_src.shape).unbind()


def _launch(h: Tensor, wiring: Wiring) -> tuple[int, dict[str, Any]]:
    _, heads, width = h.shape
    shape = {"H": heads, "D": width, "HP": padded(heads, 1), "DP": padded(width, 1), "num_warps": 4}
    rows = max(1, 2048 // (shape["HP"] * shape["DP"]))
    return sum(cdiv(size, rows) for size in wiring.sizes), shape | {"ROWS": rows}


def _list(wiring: Wiring, tile: int) -> list[int]:
    num_src = [wiring.sizes[table] for table in wiring.sources]
    uses: list[tuple[list[int], list[int]]] = [([], []) for _ in wiring.sizes]
    for side, (read, counts) in enumerate([(wiring.sources, num_src), (wiring.destinations, wiring.num_dst)]):
        for path, place in enumerate(itertools.accumulate(counts[:-1], initial=0)):
            uses[read[path]][side].extend((path, counts[path], place))
    head: list[int] = []
    body: list[int] = []
    first = tiles = 0
    for size, (as_source, as_destination) in zip(wiring.sizes, uses, strict=True):
        at = 6 * len(uses) + len(body)
        head += first, size, tiles, at, at + len(as_source), at + len(as_source) + len(as_destination)
        body += as_source + as_destination
        first, tiles = first + size, tiles + cdiv(size, tile)
    return head + body
