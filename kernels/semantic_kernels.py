"""The kernels of semantic attention. Neither z nor the hidden layer reaches memory: each kernel recomputes them.

They follow a listing of five int64 for each path: its first row of the messages, its nodes, its type's first row
of the output, and its type's first path and the one after its last. W is the width, and UNITS that of the hidden layer.
"""

import triton
import triton.language as tl

from hetkern.kernels.launch import launchable
from hetkern.kernels.tiles import (
    add_linear_gradients,
    add_to,
    linear,
    load_rows,
    own_first_tile,
    own_row,
    store_rows,
)


@triton.jit
def _path(listed: tl.tensor, path: tl.tensor) -> tl.tuple:
    at = listed + 5 * path
    return tl.load(at), tl.load(at + 1).to(tl.int32), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def _activated(
    inputs: tl.tuple,
    path: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    W: tl.constexpr,
    WP: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """z at these rows, from (messages, bias)."""
    z = load_rows(inputs[0], row, live, W, WP)
    if inputs[1] is not None:
        column = tl.arange(0, WP)[None, :]
        z += tl.load(inputs[1] + path * W + column, column < W, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)
    if ACTIVATION == "elu":  # near 0, exp(z) - 1 would lose its digits
        series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120)))))
        z = tl.where(z < 0, tl.where(z > -0.15, series, tl.exp(z) - 1), z)
    return z


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1)


@launchable(do_not_specialize=["paths"])
def semantic_sums_kernel(
    inputs: tl.tuple,  # messages [rows, W], and bias [paths, W] or None
    scorer: tl.tuple,  # weight [UNITS, W], bias [UNITS], query [UNITS]
    grad: tl.tensor,  # [nodes of all types, W], or None
    listed: tl.tensor,
    partial: tl.tensor,  # [paths, programs]
    paths: tl.tensor,
    W: tl.constexpr,
    WP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each path's sum over its nodes: of their scores, or with `grad`, of grad . z, which is beta's gradient."""
    before = tl.zeros([], tl.int32)
    for path in tl.range(0, paths):
        first, nodes, first_out, _, _ = _path(listed, path)
        total = tl.zeros([ROWS], tl.float32)
        for tile in tl.range(own_first_tile(before), tl.cdiv(nodes, ROWS), tl.num_programs(0)):
            node = tile * ROWS + tl.arange(0, ROWS)
            z = _activated(inputs, path, first + node, node < nodes, W, WP, ACTIVATION)
            if grad is not None:
                total += tl.sum(z * load_rows(grad, first_out + node, node < nodes, W, WP), 1)
            else:
                for first_unit in range(0, UNITS, BLOCK):
                    unit = first_unit + tl.arange(0, BLOCK)
                    query = tl.load(scorer[2] + unit, unit < UNITS, 0.0).to(tl.float32)
                    hidden = _tanh(linear(z, scorer, unit, UNITS, W, PRECISION)[0])
                    total += tl.where(node < nodes, tl.sum(hidden * query[None, :], 1), 0.0)
        tl.store(partial + path * tl.num_programs(0) + tl.program_id(0), tl.sum(total))
        before += tl.cdiv(nodes, ROWS)


@launchable(do_not_specialize=["paths"])
def semantic_combine_kernel(
    inputs: tl.tuple,
    sums: tl.tensor,  # [paths]: the sums of the scores, or None where beta is given
    beta: tl.tensor,  # [paths]: written, unless it is given
    listed: tl.tensor,
    out: tl.tensor,  # [nodes of all types, W]
    paths: tl.tensor,
    W: tl.constexpr,
    WP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    PATHS: tl.constexpr,
) -> None:
    """out = the sum over a type's paths of beta * z. Every program finds beta for itself."""
    before, start, each = tl.zeros([], tl.int32), tl.zeros([], tl.int64), tl.arange(0, PATHS)
    while start < paths:
        first, nodes, first_out, _, end = _path(listed, start)
        if sums is not None:
            scores = tl.load(sums + start + each, start + each < end, float("-inf")) / tl.maximum(nodes, 1)
            top = tl.max(scores)
            mass = tl.sum(tl.exp(scores - top))
            tl.store(beta + start + each, tl.exp(scores - top) / mass, (start + each < end) & (tl.program_id(0) == 0))
        for tile in tl.range(own_first_tile(before), tl.cdiv(nodes, ROWS), tl.num_programs(0)):
            node = tile * ROWS + tl.arange(0, ROWS)
            total = tl.zeros([ROWS, WP], tl.float32)
            for path in tl.range(start, end):
                if sums is not None:
                    weight = tl.exp(tl.load(sums + path) / tl.maximum(nodes, 1) - top) / mass
                else:
                    weight = tl.load(beta + path)
                total += weight * _activated(
                    inputs, path, first + (path - start) * nodes + node, node < nodes, W, WP, ACTIVATION
                )
            store_rows(out, first_out + node, total, node < nodes, W)
        before, start = before + tl.cdiv(nodes, ROWS), end


@launchable(do_not_specialize=["paths"])
def semantic_bwd_kernel(
    grad: tl.tensor,  # [nodes of all types, W]
    d_betas: tl.tuple,  # two [paths], which add up to beta's gradient
    inputs: tl.tuple,
    scorer: tl.tuple,  # None where beta is given
    beta: tl.tensor,
    listed: tl.tensor,
    d_messages: tl.tensor,
    partial: tl.tensor,  # [programs, size]: the gradients of the scorer's three, then of the bias; None without both
    size: tl.tensor,
    paths: tl.tensor,
    W: tl.constexpr,
    WP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    PATHS: tl.constexpr,
) -> None:
    """d_z = beta * grad + what reaches z through its score, whose gradient is the same for all nodes of a path."""
    QUERY_AT: tl.constexpr = (UNITS * W + 15) // 16 * 16 + (UNITS + 15) // 16 * 16
    BIAS_AT: tl.constexpr = QUERY_AT + (UNITS + 15) // 16 * 16
    if partial is not None:
        own = own_row(partial, size)
    before = tl.zeros([], tl.int32)
    for path in tl.range(0, paths):
        first, nodes, first_out, start, end = _path(listed, path)
        for tile in tl.range(own_first_tile(before), tl.cdiv(nodes, ROWS), tl.num_programs(0)):
            node = tile * ROWS + tl.arange(0, ROWS)
            z = _activated(inputs, path, first + node, node < nodes, W, WP, ACTIVATION)
            d_z = tl.load(beta + path) * load_rows(grad, first_out + node, node < nodes, W, WP)
            if scorer is not None:
                d_score = _softmax_gradient(beta, d_betas, path, start, end, PATHS) / nodes
                d_scores = tl.where(node < nodes, d_score, 0.0)[:, None]
                for first_unit in range(0, UNITS, BLOCK):
                    unit = first_unit + tl.arange(0, BLOCK)
                    query = tl.load(scorer[2] + unit, unit < UNITS, 0.0).to(tl.float32)
                    hidden, weight = linear(z, scorer, unit, UNITS, W, PRECISION)
                    hidden = _tanh(hidden)
                    add_to(own + QUERY_AT + unit, tl.sum(d_scores * hidden, 0), unit < UNITS)
                    d_hidden = d_scores * query[None, :] * (1 - hidden * hidden)
                    d_z += tl.dot(d_hidden, weight, input_precision=PRECISION)
                    add_linear_gradients(own, d_hidden, z, unit, UNITS, W, PRECISION)
            if ACTIVATION == "relu":
                d_z = tl.where(z <= 0, 0.0, d_z)
            if ACTIVATION == "elu":
                d_z = tl.where(z <= 0, d_z * (z + 1), d_z)
            store_rows(d_messages, first + node, d_z, node < nodes, W)
            if inputs[1] is not None:
                column = tl.arange(0, WP)
                add_to(own + BIAS_AT + path * W + column, tl.sum(d_z, 0), column < W)
        before += tl.cdiv(nodes, ROWS)


@triton.jit
def _softmax_gradient(
    beta: tl.tensor, d_betas: tl.tuple, path: tl.tensor, start: tl.tensor, end: tl.tensor, PATHS: tl.constexpr
) -> tl.tensor:
    each = start + tl.arange(0, PATHS)
    d_each = tl.load(d_betas[0] + each, each < end, 0.0) + tl.load(d_betas[1] + each, each < end, 0.0)
    d_own = tl.load(d_betas[0] + path) + tl.load(d_betas[1] + path)
    return tl.load(beta + path) * tl.sum(tl.load(beta + each, each < end, 0.0) * (d_own - d_each))
