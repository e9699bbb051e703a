"""The kernels of input dropout and projection. The mask is attention's hash of (node, feature, copy).

F is the number of features, and W the width of the result.
"""

import triton
import triton.language as tl

from hetkern.kernels.attention_lanes import dropout_keys, kept
from hetkern.kernels.launch import launchable


@triton.jit
def _dropped(values: tl.tensor, mask: tl.tuple, node: tl.tensor, feature: tl.tensor, copy: tl.tensor) -> tl.tensor:
    """The values under the mask (seed, threshold, scale), or as they are without one."""
    if mask is not None:
        keys = dropout_keys(mask[0], node, copy, None, None, None, 0)
        values *= tl.where(kept(keys, feature.to(tl.int32), None, None, mask[1]), mask[2], 0.0)
    return values


@triton.jit
def _block(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + row * COLUMNS + column, (row < rows) & (column < COLUMNS), 0.0).to(tl.float32)


@launchable(do_not_specialize=["copies", "bags", "rows"])
def sum_bags_kernel(
    indptr: tl.tensor,
    entries: tl.tuple,  # each entry's row of the table, value and bag; None to add up the table's own rows
    table: tl.tensor,  # [copies, rows, W]
    bias: tl.tensor,  # [copies, W] or None
    mask: tl.tuple,
    out: tl.tensor,  # [copies, bags, W]
    copies: tl.tensor,
    bags: tl.tensor,
    rows: tl.tensor,
    W: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
    BY_NODE: tl.constexpr,
) -> None:
    """out[copy, bag] = the sum over its entries of dropout(value) * table[copy, row]. One program owns one bag."""
    bag, copy = tl.program_id(0) // copies, tl.program_id(0) % copies
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    table += copy.to(tl.int64) * rows * W
    last, total = tl.load(indptr + bag + 1), tl.zeros([ENTRIES, COLUMNS], tl.float32)
    for first in tl.range(tl.load(indptr + bag), last, ENTRIES):
        at = first + tl.arange(0, ENTRIES)[:, None]
        if entries is None:
            total += tl.load(table + at * W + column, (at < last) & (column < W), 0.0)
        else:
            row, value = tl.load(entries[0] + at, at < last, 0), tl.load(entries[1] + at, at < last, 0.0).to(tl.float32)
            if BY_NODE:
                value = _dropped(value, mask, bag, row, copy)
            elif mask is not None:  # a program may own only a piece of a feature
                value = _dropped(value, mask, row, tl.load(entries[2] + first), copy)
            total += value * tl.load(table + row.to(tl.int64) * W + column, (value != 0) & (column < W), 0.0).to(
                tl.float32
            )
    result = tl.sum(total, 0, keep_dims=True)
    if bias is not None:
        result += tl.load(bias + copy * W + column, column < W).to(tl.float32)
    tl.store(out + (copy.to(tl.int64) * bags + bag) * W + column, result, column < W)


@launchable(do_not_specialize=["copies", "nodes"])
def project_fwd_kernel(
    x: tl.tensor,  # [nodes, F]
    weight: tl.tensor,  # [copies, F, W]
    bias: tl.tensor,  # [copies, W] or None
    mask: tl.tuple,
    out: tl.tensor,  # [parts, copies, nodes, W]
    copies: tl.tensor,
    nodes: tl.tensor,
    F: tl.constexpr,
    W: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out = dropout(x) @ weight + bias. One program owns ROWS by COLUMNS, over one part of SPAN features."""
    copy, part = tl.program_id(0) % copies, tl.program_id(2)
    node = (tl.program_id(0) // copies).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight += copy.to(tl.int64) * F * W
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, SPAN, DEPTH):
        feature = part * SPAN + first + tl.arange(0, DEPTH)
        inputs = _dropped(_block(x, node, feature[None, :], nodes, F), mask, node, feature[None, :], copy)
        total += tl.dot(inputs, _block(weight, feature[:, None], column, F, W), input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + copy * W + column, (column < W) & (part == 0), 0.0).to(tl.float32)
    tl.store(
        out + ((part * copies + copy).to(tl.int64) * nodes + node) * W + column, total, (node < nodes) & (column < W)
    )


@launchable(do_not_specialize=["copies", "nodes", "span"])
def project_weight_kernel(
    grad: tl.tensor,  # [copies, nodes, W]
    x: tl.tensor,
    mask: tl.tuple,
    partial: tl.tensor,  # [parts, size]: the gradients of the weight and of the bias
    size: tl.tensor,
    copies: tl.tensor,
    nodes: tl.tensor,
    span: tl.tensor,
    F: tl.constexpr,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """d_weight = dropout(x).T @ grad. One program owns ROWS features by COLUMNS, over one part of `span` nodes."""
    copy, tile, part = tl.program_id(0) % copies, tl.program_id(0) // copies, tl.program_id(2).to(tl.int64)
    feature = tile * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    grad += copy.to(tl.int64) * nodes * W
    total, d_bias = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([DEPTH, COLUMNS], tl.float32)
    for first in tl.range(0, tl.minimum(span, nodes - part * span).to(tl.int32), DEPTH):
        node = part * span + first + tl.arange(0, DEPTH)
        inputs = tl.load(
            x + node[None, :] * F + feature[:, None], (node[None, :] < nodes) & (feature[:, None] < F), 0.0
        )
        inputs = _dropped(inputs.to(tl.float32), mask, node[None, :], feature[:, None], copy)
        grads = _block(grad, node[:, None], column, nodes, W)
        total += tl.dot(inputs, grads, input_precision=PRECISION)
        d_bias += grads
    partial += part * size
    tl.store(
        partial + (copy.to(tl.int64) * F + feature[:, None]) * W + column, total, (feature[:, None] < F) & (column < W)
    )
    partial += (copies.to(tl.int64) * F * W + 15) // 16 * 16
    tl.store(partial + copy * W + column, tl.sum(d_bias, 0, keep_dims=True), (column < W) & (tile == 0))


@launchable(do_not_specialize=["copies", "nodes"])
def project_input_kernel(
    grad: tl.tensor,
    weight: tl.tensor,
    mask: tl.tuple,
    d_x: tl.tensor,
    copies: tl.tensor,
    nodes: tl.tensor,
    F: tl.constexpr,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """d_x = the sum over copies of dropout(grad @ weight.T). One program owns ROWS nodes by COLUMNS features."""
    node = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    feature = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for copy in tl.range(0, copies):
        own, nth = tl.zeros([ROWS, COLUMNS], tl.float32), tl.cast(copy, tl.int64)
        for first in range(0, W, DEPTH):
            column = first + tl.arange(0, DEPTH)[None, :]
            weights = tl.trans(_block(weight + nth * F * W, feature[:, None], column, F, W))
            own += tl.dot(_block(grad + nth * nodes * W, node, column, nodes, W), weights, input_precision=PRECISION)
        total += _dropped(own, mask, node, feature[None, :], copy)
    tl.store(d_x + node * F + feature[None, :], total, (node < nodes) & (feature[None, :] < F))
