"""Attention over bicliques without visiting their edges. csrc/cpu/biclique_scan.cpp explains the method.

For each head, a biclique's columns are sorted by score and cut into tiles. `tables` is (peak, scores, sums,
scalars, carried sums, carried scalars). Side 0 of a sum runs from the top score down and side 1 from the bottom
up, within a tile; the carried sums add the tiles before it. Each row of the biclique then looks up one line a side
and leaves a piece, as a segment of visited edges does.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hetkern.graph.rows import Rows
from hetkern.graph.schedule import TILE, Tiles
from hetkern.kernels import attention_backward, attention_forward
from hetkern.kernels.attention_lanes import (
    LOWEST_TOP,
    exp,
    head_sum,
    lane_grid,
    lane_shape,
    lanes,
    leaky_relu,
    load_lines,
)
from hetkern.kernels.biclique_sort import count_up_to, score_of, sorted_keys, tile_of
from hetkern.kernels.launch import launchable

# One program reads a whole biclique, so it takes few, wide steps.
PEAK = {"BLOCK": 4096, "num_warps": 16}


def biclique_scan_fwd(rows: Rows, h: Tensor, s_src: Tensor, s_dst: Tensor, slope: float, results: Any) -> None:
    peak = s_src.new_empty(rows.tiles.sizes.shape[0], h.shape[1])
    _look_up(rows, _tables(rows.tiles, h, s_src, None, peak, slope), s_dst, None, slope, results)


def biclique_scan_bwd(
    rows: Rows, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, packed: Tensor, slope: float, results: Any
) -> None:
    assert rows.shared is not None
    peak = s_src.new_empty(rows.tiles.sizes.shape[0], h.shape[1])
    biclique_peak_kernel[(peak.numel(),)](rows.shared.row, rows.shared.row_ptr, s_src, peak, h.shape[1], **PEAK)
    _look_up(rows, _tables(rows.tiles, grad, s_dst, packed, peak, slope), s_src, h, slope, results)


def _tables(
    tiles: Tiles, values: Tensor, column_scores: Tensor, packed: Tensor | None, peak: Tensor, slope: float
) -> tuple[Tensor, ...]:
    (_, heads, width), empty = values.shape, peak.new_empty
    blocks, columns, count = peak.shape[0], tiles.nodes.shape[0], tiles.block.shape[0]
    keys = sorted_keys(tiles, column_scores)
    within = empty(heads, columns), empty(heads, columns, 2, width), empty(heads, columns, 2)
    tables = peak, *within, empty(count, heads, 2, width), empty(count, heads, 2)
    part = min(triton.next_power_of_2(width), 32)
    shape = {"H": heads, "D": width, "PART": part, "TILE": TILE, "num_warps": max(1, part // 8)}
    parts = triton.cdiv(width, part)
    biclique_tile_kernel[count * heads, parts](tiles.tables, keys, values, packed, tables, columns, slope, **shape)
    biclique_carry_kernel[blocks * heads, parts](tiles.tables, tables, columns, **shape)
    return tables


def _look_up(rows: Rows, tables: Any, row_scores: Tensor, h: Tensor | None, slope: float, results: Any) -> None:
    assert rows.shared is not None
    entries = rows.shared.row, rows.shared.block, rows.scan.entry_slot
    count, shape = len(rows.shared.row), lane_shape(*results[0].shape[1:])
    biclique_look_up_kernel[lane_grid(count, shape)](
        entries, rows.tiles.tables, tables, row_scores, h, results, count, tables[1].shape[1], slope, TILE=TILE, **shape
    )


@launchable()
def biclique_peak_kernel(
    sources: tl.tensor, ptr: tl.tensor, s_src: tl.tensor, peak: tl.tensor, H: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """peak[b, head]: the top score among biclique b's sources. A program owns one."""
    block, head = tl.program_id(0) // H, tl.program_id(0) % H
    first, last = tl.load(ptr + block), tl.load(ptr + block + 1)
    top = tl.full([BLOCK], LOWEST_TOP, tl.float32)
    while first < last:
        at = first + tl.arange(0, BLOCK)
        j = tl.load(sources + at, at < last, 0).to(tl.int64)
        score = tl.load(s_src + j * H + head, at < last, LOWEST_TOP)
        top = tl.where(score > top, score, top)
        first += BLOCK
    tl.store(peak + tl.program_id(0), tl.max(top))


@launchable(do_not_specialize=["columns"])
def biclique_tile_kernel(
    tiles: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    packed: tl.tensor,
    tables: tl.tuple,
    columns: tl.tensor,
    slope: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Running sums of weighted columns. A program owns PART features of one head of one tile.

    Forward, a source weighs exp(tilt (t - peak)) and its scalar is 1; the peak is the last in order, and is
    stored. Backward, a destination weighs what the peak source weighs in its row, on that side, and its scalar is
    delta.
    """
    peaks, scores, sums, scalars = tables[0], tables[1], tables[2], tables[3]
    head, block, _, last, start = tile_of(tiles, H, TILE)
    d = tl.program_id(1) * PART + tl.arange(0, PART)[None, :]
    if packed is None:
        peak = tl.maximum(score_of(tl.load(keys + head * columns + last - 1)), LOWEST_TOP)
        tl.store(peaks + block * H + head, peak, (start + TILE >= last) & (tl.program_id(1) == 0))
    else:
        peak = tl.load(peaks + block * H + head)
    for side in tl.static_range(2):
        k = tl.arange(0, TILE)[:, None]
        at = start + (k if side else TILE - 1 - k)
        live, line = at < last, head * columns + at
        key = tl.load(keys + line, live, 0)
        node, score = tl.load(tiles[3] + key.to(tl.int32)).to(tl.int64), score_of(key)
        if packed is None:
            weight = exp((score - peak) * slope if side else score - peak)
            scalar = weight
        else:
            _s, top, inverse, delta = attention_backward.destination(packed, node, head, live, H)
            weight = exp((below((score + peak) * slope, top) if side else score + peak) - top) * inverse
            scalar = weight * delta
        v = tl.load(values + (node * H + head) * D + d, live & (d < D), 0.0).to(tl.float32)
        tl.store(sums + (line * 2 + side) * D + d, tl.cumsum(tl.where(live, weight, 0.0) * v, 0), live & (d < D))
        if tl.program_id(1) == 0:
            tl.store(scalars + line * 2 + side, tl.cumsum(tl.where(live, scalar, 0.0), 0), live)
            if side:
                tl.store(scores + line, score, live)


@launchable(do_not_specialize=["columns"])
def biclique_carry_kernel(
    tiles: tl.tuple,
    tables: tl.tuple,
    columns: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PART: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The totals of the tiles before each tile, on each side. A program owns PART features of a biclique's head."""
    sums, scalars, carried, carried_scalars = tables[2], tables[3], tables[4], tables[5]
    block, head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    first_tile, first = tl.load(tiles[1] + block), head * columns + tl.load(tiles[2] + block)
    count, d = tl.load(tiles[1] + block + 1) - first_tile, tl.program_id(1) * PART + tl.arange(0, PART)[None, :]
    for side in tl.static_range(2):
        total, scalar_total, done = tl.zeros([1, PART], tl.float32), tl.zeros([1, 1], tl.float32), 0
        while done < count:
            k = done + tl.arange(0, 64)[:, None]
            tile = k if side else count - 1 - k
            line = (first + (tile * TILE - 1 if side else (tile + 1) * TILE)) * 2 + side  # where the tile before ends
            to, follows = ((first_tile + tile) * H + head) * 2 + side, (k > 0) & (k < count)
            before, scalar = tl.load(sums + line * D + d, follows & (d < D), 0.0), tl.load(scalars + line, follows, 0.0)
            tl.store(carried + to * D + d, total + tl.cumsum(before, 0), (k < count) & (d < D))
            tl.store(carried_scalars + to, scalar_total + tl.cumsum(scalar, 0), (k < count) & (tl.program_id(1) == 0))
            total += tl.sum(before, 0, keep_dims=True)
            scalar_total += tl.sum(scalar, 0, keep_dims=True)
            done += 64


@launchable(do_not_specialize=["count", "columns"])
def biclique_look_up_kernel(
    entries: tl.tuple,
    tiles: tl.tuple,
    tables: tl.tuple,
    row_scores: tl.tensor,
    h: tl.tensor,
    results: tl.tuple,
    count: tl.tensor,
    columns: tl.tensor,
    slope: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
    VEC: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each entry's piece of its row: forward, or with `h` backward. A program owns a few entries."""
    peaks, scores, sums, scalars, carried, carried_scalars = tables
    entry, head, d, ok = lanes(count, H, PARTS, VEC, LANES)
    row, block = tl.load(entries[0] + entry, ok, 0).to(tl.int64), tl.load(entries[1] + entry, ok, 0).to(tl.int64)
    slot, first = tl.load(entries[2] + entry, ok, 0).to(tl.int64), tl.load(tiles[2] + block)
    size = (tl.load(tiles[2] + block + 1) - first).to(tl.int32)
    first += head.to(tl.int64) * columns
    own, peak = tl.load(row_scores + row * H + head), tl.load(peaks + block * H + head)

    cut = count_up_to(scores + first, size, -own, tl.max(tl.where(ok, size, 0)))  # scores that are not positive here

    found: tl.tuple = ()
    for side in tl.static_range(2):
        at = cut - side
        live, line = (at >= 0) & (at < size), (first + at) * 2 + side
        tile = ((tl.load(tiles[1] + block) + at // TILE) * H + head) * 2 + side
        total = load_lines(sums, line, d, live, D) + load_lines(carried, tile, d, live, D)
        found += (total, tl.load(scalars + line, live, 0.0) + tl.load(carried_scalars + tile, live, 0.0))
    sum_pos, scalar_pos, sum_neg, scalar_neg = found

    if h is None:
        top = tl.maximum(leaky_relu(own + peak, slope), LOWEST_TOP)
        pos, neg = exp(own + peak - top), exp(below((own + peak) * slope, top) - top)
        mass_pos, mass_neg, sum_pos, sum_neg = pos * scalar_pos, neg * scalar_neg, pos * sum_pos, neg * sum_neg
        if results[2] is None:
            mass_pos, sum_pos = mass_pos + mass_neg, sum_pos + sum_neg
        attention_forward.finish(results, (top, mass_pos, mass_neg, sum_pos, sum_neg), row, slot, head, d, ok, H, D)
    else:
        pos, neg = exp(own - peak), exp((own - peak) * slope)
        v = load_lines(h, row * H + head, d, ok, D)
        d_score = head_sum((pos * sum_pos + slope * neg * sum_neg) * v, PARTS)
        d_score -= pos * scalar_pos + slope * neg * scalar_neg
        attention_backward.finish(results, pos * sum_pos + neg * sum_neg, d_score, row, slot, head, d, ok, H, D)


@triton.jit
def below(product: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The product itself, but rounded as `leaky_relu` rounds it before the top score is subtracted."""
    return tl.where(product > top, top, product)
