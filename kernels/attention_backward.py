"""Attention's backward kernels. The softmax weights are recomputed from each destination's top score and sum.

With alpha the softmax weight, w its dropout and edge factors, tilt the LeakyReLU's slope and delta = grad . out:

    d_h[j] = sum_i alpha w grad[i]        d_s_src[j] = sum_i tilt alpha (w grad[i] . h[j] - delta[i])

`results` is (d_h, d_s_src, parts, part_scores), the last two being scratch for cut rows, or None.
"""

import triton
import triton.language as tl

from hetkern.kernels.attention_lanes import (
    columns,
    dropout_keys,
    exp,
    head_sum,
    kept,
    lanes,
    leaky_relu,
    load_lines,
    segments,
    store_lines,
)
from hetkern.kernels.launch import launchable


@triton.jit
def pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return low.to(tl.uint32, bitcast=True).to(tl.int64) | (high.to(tl.int32, bitcast=True).to(tl.int64) << 32)


@triton.jit
def unpack(pair: tl.tensor) -> tl.tuple:
    return pair.to(tl.int32).to(tl.float32, bitcast=True), (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def destination(packed: tl.tensor, i: tl.tensor, head: tl.tensor, live: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """(s_dst, top, inverse, delta): two 8-byte loads, from what is one cache line for 8 heads."""
    at = packed + head + i.to(tl.int64) * (2 * H)
    s, top = unpack(tl.load(at, live, 0))
    inverse, delta = unpack(tl.load(at + H, live, 0))
    return s, top, inverse, delta


@triton.jit
def finish(
    results: tl.tuple,
    d_h: tl.tensor,
    d_score: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    d: tl.tensor,
    ok: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Writes a whole row's gradients, or leaves a piece of a row in its scratch slot."""
    if slot is not None and results[2] is not None:
        store_lines(results[2], slot * H + head, d, d_h, ok & (slot >= 0), D)
        tl.store(results[3] + slot * H + head, d_score, ok & (slot >= 0))
        ok &= slot < 0
    store_lines(results[0], row * H + head, d, d_h, ok, D)
    tl.store(results[1] + row * H + head, d_score, ok)


@launchable(do_not_specialize=["count"])
def attention_bwd_nodes_kernel(
    grad: tl.tensor,
    sums: tl.tuple,
    s_dst: tl.tensor,
    packed: tl.tensor,
    d_dst: tl.tensor,
    count: tl.tensor,
    slope: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
    VEC: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """d_s_dst, which needs no edge, and the int64 [num_dst, 2, H] record that `destination` reads."""
    exact, lean, stats = sums
    row, head, d, ok = lanes(count, H, PARTS, VEC, LANES)
    line, pair = row * H + head, row * 2 * H + head
    g = load_lines(grad, line, d, ok, D)
    delta = head_sum(g * load_lines(exact, line, d, ok, D), PARTS)
    tl.store(d_dst + line, (1 - slope) * head_sum(g * load_lines(lean, line, d, ok, D), PARTS), ok)
    tl.store(packed + pair, pack(tl.load(s_dst + line, ok, 0.0), tl.load(stats + pair, ok, 0.0)), ok)
    tl.store(packed + pair + H, pack(tl.load(stats + pair + H, ok, 0.0), delta), ok)


@launchable(do_not_specialize=["count", "threshold"])
def attention_bwd_kernel(
    grad: tl.tensor,
    h: tl.tensor,
    s_src: tl.tensor,
    packed: tl.tensor,
    indices: tl.tensor,
    schedule: tl.tuple,
    by_edge: tl.tuple,
    d_terms: tl.tuple,
    results: tl.tuple,
    count: tl.tensor,
    slope: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
    VEC: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """One pass over the transposed graph. A program walks a few segments of sources' rows in step."""
    seed, salts, segment_salts, edge_ids, edge_score, edge_weight = by_edge
    item, head, d, ok = lanes(count, H, PARTS, VEC, LANES)
    row, start, length, slot = segments(schedule, item, ok)
    t = tl.load(s_src + row * H + head, length > 0, 0.0)
    v = load_lines(h, row * H + head, d, length > 0, D)
    if seed is not None:
        keys = dropout_keys(seed, row, head, segment_salts, item, ok, 1)
    total, tilted = tl.zeros([LANES, VEC], tl.float32), tl.zeros([LANES, VEC], tl.float32)
    offset = tl.zeros([LANES, 1], tl.float32)
    done, longest = 0, tl.max(length)
    coming = columns(indices + start, done, length, UNROLL)
    while done < longest:
        batch, coming = coming, columns(indices + start, done + UNROLL, length, UNROLL)
        loaded: tl.tuple = ()
        for u in tl.static_range(UNROLL):
            live = batch[u] >= 0
            g = load_lines(grad, batch[u].to(tl.int64) * H + head, d, live, D)
            loaded += ((g, destination(packed, batch[u], head, live, H)),)
        for u in tl.static_range(UNROLL):
            g, live, place = loaded[u][0], batch[u] >= 0, start + done + u
            s, top, inverse, delta = loaded[u][1]
            if edge_ids is not None:
                edge = tl.load(edge_ids + place, live, 0) * H + head
            x = s + (t if edge_score is None else t + tl.load(edge_score + edge, live, 0.0))
            alpha = tl.where(live, exp(leaky_relu(x, slope) - top) * inverse, 0.0)
            tilt, weight = tl.where(x > 0, 1.0, slope), alpha
            if seed is not None:
                weight = tl.where(kept(keys, batch[u], salts, place, threshold), alpha * scale, 0.0)
            if edge_ids is not None:
                along = head_sum(g * v, PARTS)
                if edge_weight is not None:
                    tl.store(d_terms[1] + edge, weight * along, live)
                    weight *= tl.load(edge_weight + edge, live, 0.0)
                if edge_score is not None:
                    tl.store(d_terms[0] + edge, tilt * (weight * along - alpha * delta), live)
            total += weight * g
            tilted += weight * tilt * g
            offset += alpha * tilt * delta
        done += UNROLL
    finish(results, total, head_sum(tilted * v, PARTS) - offset, row, slot, head, d, ok, H, D)


@launchable(do_not_specialize=["count"])
def attention_bwd_merge_kernel(
    cuts: tl.tuple,
    results: tl.tuple,
    count: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
    VEC: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """Adds up the pieces of cut rows in slot order. A program owns a few rows."""
    item, head, d, ok = lanes(count, H, PARTS, VEC, LANES)
    row, first, pieces = tl.load(cuts[0] + item, ok, 0), tl.load(cuts[1] + item, ok, 0), tl.load(cuts[2] + item, ok, 0)
    d_h, d_score = tl.zeros([LANES, VEC], tl.float32), tl.zeros([LANES, 1], tl.float32)
    done, longest = 0, tl.max(pieces)
    while done < longest:
        for u in tl.static_range(UNROLL):
            line, live = (first + done + u).to(tl.int64) * H + head, done + u < pieces
            d_h += load_lines(results[2], line, d, live, D)
            d_score += tl.load(results[3] + line, live, 0.0)
        done += UNROLL
    finish(results, d_h, d_score, row.to(tl.int64), None, head, d, ok, H, D)
