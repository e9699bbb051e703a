"""Attention's forward kernels. hetkern/ops/scoring.py defines the sums that they keep.

A lane carries (top, mass+, mass-, sum+, sum-): the top score so far and, against it, the weights and weighted
features of the edges with positive scores and of the rest. Inference keeps everything on the + side.
`results` is (out, exact, lean, stats, parts, part_stats), with None for what a call does not need.
"""

import triton
import triton.language as tl

from hetkern.kernels.attention_lanes import (
    LOWEST_TOP,
    columns,
    dropout_keys,
    exp,
    kept,
    lanes,
    leaky_relu,
    load_lines,
    segments,
    store_lines,
)
from hetkern.kernels.launch import launchable


@triton.jit
def nothing_yet(LANES: tl.constexpr, VEC: tl.constexpr) -> tl.tuple:
    mass, total = tl.zeros([LANES, 1], tl.float32), tl.zeros([LANES, VEC], tl.float32)
    return mass + LOWEST_TOP, mass, mass, total, total


@triton.jit
def rescaled(state: tl.tuple, new_top: tl.tensor) -> tl.tuple:
    top, mass_pos, mass_neg, sum_pos, sum_neg = state
    shrink = exp(top - new_top)
    return new_top, mass_pos * shrink, mass_neg * shrink, sum_pos * shrink, sum_neg * shrink


@triton.jit
def finish(
    results: tl.tuple,
    state: tl.tuple,
    row: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    d: tl.tensor,
    ok: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """Writes a whole row's results, or leaves a piece of a row in its scratch slot."""
    out, exact, lean, stats, parts, part_stats = results
    top, mass_pos, mass_neg, sum_pos, sum_neg = state
    if slot is not None and parts is not None:
        piece = ok & (slot >= 0)
        ok &= slot < 0
        tl.store(part_stats + slot * 3 * H + head, top, piece)
        tl.store(part_stats + (slot * 3 + 1) * H + head, mass_pos, piece)
        if lean is None:
            store_lines(parts, slot * H + head, d, sum_pos, piece, D)
        else:
            tl.store(part_stats + (slot * 3 + 2) * H + head, mass_neg, piece)
            store_lines(parts, slot * 2 * H + head, d, sum_pos, piece, D)
            store_lines(parts, (slot * 2 + 1) * H + head, d, sum_neg, piece, D)
    mass = mass_pos if lean is None else mass_pos + mass_neg
    inverse = 1 / tl.where(mass == 0, float("inf"), mass)
    mean = (sum_pos if lean is None else sum_pos + sum_neg) * inverse
    store_lines(out, row * H + head, d, mean, ok, D)
    if exact is not None:
        store_lines(exact, row * H + head, d, mean, ok, D)
    if lean is not None:
        store_lines(lean, row * H + head, d, (sum_pos * mass_neg - sum_neg * mass_pos) * (inverse * inverse), ok, D)
        tl.store(stats + row * 2 * H + head, top, ok)
        tl.store(stats + (row * 2 + 1) * H + head, inverse, ok)


@launchable(do_not_specialize=["count", "threshold"])
def attention_fwd_kernel(
    h: tl.tensor,
    s_src: tl.tensor,
    s_dst: tl.tensor,
    indices: tl.tensor,
    schedule: tl.tuple,
    by_edge: tl.tuple,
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
    """out[i] = sum_j softmax_j(LeakyReLU(s_dst[i] + s_src[j])) h[j], for h [num_src, H, D].

    A program walks a few segments in step, UNROLL edges at a time, with one rescaling for each batch.
    """
    seed, salts, segment_salts, edge_ids, edge_score, edge_weight = by_edge
    item, head, d, ok = lanes(count, H, PARTS, VEC, LANES)
    row, start, length, slot = segments(schedule, item, ok)
    s = tl.load(s_dst + row * H + head, ok, 0.0)
    if seed is not None:
        keys = dropout_keys(seed, row, head, segment_salts, item, ok, 0)
    state = nothing_yet(LANES, VEC)
    done, longest = 0, tl.max(length)
    coming = columns(indices + start, done, length, UNROLL)
    while done < longest:
        batch, coming = coming, columns(indices + start, done + UNROLL, length, UNROLL)
        loaded: tl.tuple = ()
        top = state[0]
        for u in tl.static_range(UNROLL):
            live, line = batch[u] >= 0, batch[u].to(tl.int64) * H + head
            v, t = load_lines(h, line, d, live, D), tl.load(s_src + line, live, 0.0)
            if edge_score is not None:
                t += tl.load(edge_score + tl.load(edge_ids + start + done + u, live, 0) * H + head, live, 0.0)
            score = tl.where(live, leaky_relu(s + t, slope), float("-inf"))
            top = tl.maximum(top, score)
            loaded += ((v, score, s + t > 0),)
        top, mass_pos, mass_neg, sum_pos, sum_neg = rescaled(state, top)
        for u in tl.static_range(UNROLL):
            v, score, positive = loaded[u]
            p = exp(score - top)
            weight = p
            if seed is not None:
                weight = tl.where(kept(keys, batch[u], salts, start + done + u, threshold), p * scale, 0.0)
            if edge_weight is not None:
                live = batch[u] >= 0
                weight *= tl.load(edge_weight + tl.load(edge_ids + start + done + u, live, 0) * H + head, live, 0.0)
            if results[2] is None:
                mass_pos += p
                sum_pos += weight * v
            else:
                mass_pos += tl.where(positive, p, 0.0)
                mass_neg += tl.where(positive, 0.0, p)
                sum_pos += tl.where(positive, weight, 0.0) * v
                sum_neg += tl.where(positive, 0.0, weight) * v
        state = top, mass_pos, mass_neg, sum_pos, sum_neg
        done += UNROLL
    finish(results, state, row, slot, head, d, ok, H, D)


@launchable(do_not_specialize=["count"])
def attention_fwd_merge_kernel(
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
    """Joins the pieces of cut rows in slot order. A program owns a few rows."""
    _, _, lean, _, parts, part_stats = results
    item, head, d, ok = lanes(count, H, PARTS, VEC, LANES)
    row, first, pieces = tl.load(cuts[0] + item, ok, 0), tl.load(cuts[1] + item, ok, 0), tl.load(cuts[2] + item, ok, 0)
    first = first.to(tl.int64)
    state = nothing_yet(LANES, VEC)
    done, longest = 0, tl.max(pieces)
    while done < longest:
        tops: tl.tuple = ()
        top = state[0]
        for u in tl.static_range(UNROLL):
            tops += (tl.load(part_stats + (first + done + u) * 3 * H + head, done + u < pieces, float("-inf")),)
            top = tl.maximum(top, tops[u])
        top, mass_pos, mass_neg, sum_pos, sum_neg = rescaled(state, top)
        for u in tl.static_range(UNROLL):
            slot, live, weight = first + done + u, done + u < pieces, exp(tops[u] - top)
            mass_pos += weight * tl.load(part_stats + (slot * 3 + 1) * H + head, live, 0.0)
            if lean is None:
                sum_pos += weight * load_lines(parts, slot * H + head, d, live, D)
            else:
                mass_neg += weight * tl.load(part_stats + (slot * 3 + 2) * H + head, live, 0.0)
                sum_pos += weight * load_lines(parts, slot * 2 * H + head, d, live, D)
                sum_neg += weight * load_lines(parts, (slot * 2 + 1) * H + head, d, live, D)
        state = top, mass_pos, mass_neg, sum_pos, sum_neg
        done += UNROLL
    finish(results, state, row.to(tl.int64), None, head, d, ok, H, D)
