"""The matrix products around `bilstm_mean`'s recurrence.

They are not left to cuBLAS, which follows another TF32 switch than an LSTM does, and cannot read scaled rows.
A column is one of a side's 4 KP gate units; D is the width of x.
"""

import triton
import triton.language as tl

from hetkern.backend import interpreting
from hetkern.kernels.bilstm_scaled import TINY, product
from hetkern.kernels.launch import launchable

INTERPRETING = tl.constexpr(interpreting())


@triton.jit
def weight_row(column: tl.tensor, K: tl.constexpr, KP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row of torch's weights that a column stands for, and whether there is one."""
    return column // KP * K + column % KP, column % KP < K


@launchable(do_not_specialize=["nodes"])
def project_kernel(
    x: tl.tensor,  # [nodes, D]
    weights: tl.tensor,  # [2, SIDE]: W_ih, W_hh, b_ih, b_hh
    pre: tl.tensor,  # [nodes, 2, 4 KP]
    nodes: tl.tensor,
    D: tl.constexpr,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """pre = W_ih x + b_ih + b_hh. One program owns ROWS nodes by COLUMNS columns."""
    TILES: tl.constexpr = 4 * KP // COLUMNS
    program = tl.program_id(0)
    node = (program // (2 * TILES)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    side, column = program // TILES % 2, program % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    unit, real = weight_row(column, K, KP)
    weights += side * SIDE
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, D, DEPTH):
        d = first + tl.arange(0, DEPTH)
        a = tl.load(x + node * D + d[None, :], (node < nodes) & (d[None, :] < D), 0.0)
        b = tl.load(weights + unit * D + d[:, None], real & (d[:, None] < D), 0.0)
        if INTERPRETING:  # which cannot multiply bfloat16
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total, input_precision="tf32x3" if pre.dtype.element_ty == tl.float32 else None)
    bias = weights + 4 * K * (D + K) + unit
    total += tl.load(bias, real, 0.0).to(tl.float32) + tl.load(bias + 4 * K, real, 0.0).to(tl.float32)
    tl.store(pre + (node * 2 + side) * 4 * KP + column, tl.where(real, total, 0.0), node < nodes)


@launchable(do_not_specialize=["nodes"])
def input_gradient_kernel(
    d_pre: tl.tensor,  # [nodes, 2, 4 KP], scaled
    scales: tl.tensor,  # [nodes, 2]
    weights: tl.tensor,
    d_x: tl.tensor,  # [nodes, D]
    nodes: tl.tensor,
    D: tl.constexpr,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """d_x = the sum over sides of d_pre W_ih. One program owns ROWS nodes by DEPTH features."""
    TILES: tl.constexpr = (D + DEPTH - 1) // DEPTH
    node = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.program_id(0) % TILES * DEPTH + tl.arange(0, DEPTH)[None, :]
    total = tl.zeros([ROWS, DEPTH], tl.float32)
    for side in tl.static_range(2):
        scale = tl.load(scales + node * 2 + side, node < nodes, 0.0)
        part = tl.zeros([ROWS, DEPTH], tl.float32)
        for first in range(0, 4 * KP, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            unit, real = weight_row(column[:, None], K, KP)
            a = tl.load(d_pre + (node * 2 + side) * 4 * KP + column[None, :], scale != 0, 0.0)
            part = product(a, tl.load(weights + side * SIDE + unit * D + d, real & (d < D), 0.0), part)
        total += part * scale
    tl.store(d_x + node * D + d, total, (node < nodes) & (d < D))


@launchable(do_not_specialize=["count", "span"])
def weight_gradient_kernel(
    d_gates: tl.tensor,  # [count, 2, 4 KP], scaled
    scales: tl.tensor,  # [count, 2]
    inputs: tl.tensor,  # `count` rows of D features, ROW_STRIDE apart, and each side's SIDE_STRIDE further on
    partial: tl.tensor,  # [parts, 2, 4 K (D + BIAS)]: the weight's gradient, then the bias's
    count: tl.tensor,
    span: tl.tensor,
    D: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    SIDE_STRIDE: tl.constexpr,
    BIAS: tl.constexpr,
    K: tl.constexpr,
    KP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """d_gates.T @ inputs, over one part of `span` rows. One program owns DEPTH features by COLUMNS columns.

    The inputs take on the rows' scales. To fit float16 again, each feature is divided by its peak so far, and the
    sum is rescaled as the peak rises. The bias is feature D, which is always 1.
    """
    TILES: tl.constexpr = 4 * KP // COLUMNS
    tile, side, part = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    d = tile // TILES * DEPTH + tl.arange(0, DEPTH)[:, None]
    column = tile % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total, peak = tl.zeros([DEPTH, COLUMNS], tl.float32), tl.full([DEPTH, 1], TINY, tl.float32)
    for first in tl.range(0, tl.minimum(span, count - part * span).to(tl.int32), ROWS, num_stages=STAGES):
        row = part * span + first + tl.arange(0, ROWS)
        scale = tl.load(scales + row * 2 + side, row < count, 0.0)
        written = scale != 0
        a = tl.load(inputs + row[None, :] * ROW_STRIDE + side * SIDE_STRIDE + d, written[None, :] & (d < D), 0.0)
        b = tl.load(d_gates + (row[:, None] * 2 + side) * 4 * KP + column, written[:, None], 0.0)
        a = a.to(tl.float32)
        if BIAS:
            a = tl.where(d == D, 1.0, a)
        a *= scale[None, :]
        higher = tl.maximum(peak, tl.max(tl.abs(a), 1, keep_dims=True))
        shrink = 1 / higher
        total = product((a * shrink).to(b.dtype), b, total * (peak * shrink))
        peak = higher
    total *= peak
    unit, real = weight_row(column, K, KP)
    partial += (part * 2 + side) * 4 * K * (D + BIAS)
    tl.store(partial + unit * D + d, total, real & (d < D))
    if BIAS:
        tl.store(partial + 4 * K * D + unit + (d - D), total, real & (d == D))


@launchable(do_not_specialize=["parts_ih", "parts_hh"])
def sum_parts_kernel(
    partial_ih: tl.tensor,  # [parts_ih, 2, 4 K (D + 1)]
    partial_hh: tl.tensor,  # [parts_hh, 2, 4 K K]
    d_weights: tl.tensor,  # [2, SIDE]
    parts_ih: tl.tensor,
    parts_hh: tl.tensor,
    D: tl.constexpr,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the parts of `weight_gradient_kernel`, in the order of the packed weights. Both biases get one sum."""
    IH: tl.constexpr = 4 * K * D
    HH: tl.constexpr = 4 * K * K
    at, side = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.program_id(1)
    in_hh = (at >= IH) & (at < IH + HH)
    at_ih = tl.where(at < IH, at, IH + at % (4 * K))
    total = tl.zeros([16, BLOCK], tl.float32)
    for first in tl.range(0, tl.maximum(parts_ih, parts_hh), 16):
        part = first + tl.arange(0, 16)[:, None]
        total += tl.load(partial_ih + (part * 2 + side) * (IH + 4 * K) + at_ih, ~in_hh & (part < parts_ih), 0.0)
        total += tl.load(partial_hh + (part * 2 + side) * HH + (at - IH), in_hh & (part < parts_hh), 0.0)
    tl.store(d_weights + side * SIDE + at, tl.sum(total, 0, keep_dims=True), at < SIDE)
