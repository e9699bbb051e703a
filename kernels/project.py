"""Launches the kernels of input dropout and projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.sparse_features import SparseFeatures
from hetkern.kernels.project_kernels import (
    project_fwd_kernel,
    project_input_kernel,
    project_weight_kernel,
    sum_bags_kernel,
)
from hetkern.kernels.tiles import cdiv, new_partial, padded, precision, processors, totals
from hetkern.ops.scoring import Scoring

_SPAN = 512  # features, where they are split


def sum_bags(x: SparseFeatures, table: Tensor, bias: Tensor | None, dropout: Scoring, by_node: bool) -> Tensor:
    (indptr, *entries), cuts = (x.by_node, None) if by_node else (x.by_feature, x.feature_cuts)
    if cuts is None:
        return _sum_bags(indptr, tuple(entries), table, bias, _mask(dropout), by_node, table.dtype)
    pieces = _sum_bags(cuts[0], tuple(entries), table, None, _mask(dropout), by_node, torch.float32)
    return _sum_bags(cuts[1], None, pieces, bias, None, by_node, table.dtype)


def _sum_bags(
    indptr: Tensor, entries: Any, table: Tensor, bias: Tensor | None, mask: Any, by_node: bool, dtype: torch.dtype
) -> Tensor:
    (copies, rows, width), bags = table.shape, indptr.shape[0] - 1
    out, columns = table.new_empty(copies, bags, width, dtype=dtype), min(padded(width), 128)
    shape = {"W": width, "COLUMNS": columns, "ENTRIES": 1024 // columns, "BY_NODE": by_node or mask is None}
    bias = None if bias is None else bias.contiguous()
    with torch.cuda.device_of(table):
        sum_bags_kernel[(bags * copies, cdiv(width, columns))](
            indptr, entries, table, bias, mask, out, copies, bags, rows, **shape, num_warps=1
        )
    return out


def project_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, dropout: Scoring, dtype: torch.dtype
) -> tuple[Any, Any]:
    (copies, features, width), nodes = weight.shape, x.shape[0]
    shape = _shape(weight, dtype, nodes)
    grid = cdiv(nodes, shape["ROWS"]) * copies, cdiv(width, shape["COLUMNS"])
    # Few nodes with many features would leave most of the GPU idle, so the features are split as well.
    span = _SPAN if grid[0] * grid[1] < 2 * processors(x.device) and features > _SPAN else features
    parts = cdiv(features, span)
    out = x.new_empty(parts, copies, nodes, width, dtype=dtype if parts == 1 else torch.float32)
    bias = None if bias is None else bias.contiguous()
    with torch.cuda.device_of(x):
        project_fwd_kernel[(*grid, parts)](
            x.contiguous(), weight.contiguous(), bias, _mask(dropout), out, copies, nodes, SPAN=span, **shape
        )
    return (out.squeeze_(0) if parts == 1 else out.sum(0).to(dtype),), ()


def project_bwd(
    grads: Sequence[Tensor],
    kept: Any,
    needed: Sequence[bool],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dropout: Scoring,
    dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    (copies, features, width), nodes, mask = weight.shape, x.shape[0], _mask(dropout)
    d_x = d_weight = d_bias = None
    with torch.cuda.device_of(x):
        if needed[0]:
            d_x, shape = x.new_empty(x.shape), _shape(weight, dtype, nodes)
            project_input_kernel[(cdiv(nodes, shape["ROWS"]), cdiv(features, shape["COLUMNS"]))](
                grads[0], weight.contiguous(), mask, d_x, copies, nodes, **shape
            )
        if needed[1] or needed[2]:
            shape, sizes = _shape(weight, dtype, features), [weight.numel(), copies * width]
            grid = cdiv(features, shape["ROWS"]) * copies, cdiv(width, shape["COLUMNS"])
            partial = new_partial(min(4 * processors(x.device) // (grid[0] * grid[1]), cdiv(nodes, 128)), sizes, x)
            span = cdiv(nodes, partial.shape[0] * shape["DEPTH"]) * shape["DEPTH"]
            project_weight_kernel[(*grid, partial.shape[0])](
                grads[0], x.contiguous(), mask, partial, partial.shape[1], copies, nodes, span, **shape
            )
            sums = totals(partial, sizes)
            d_weight, d_bias = sums[0].view(weight.shape), None if bias is None else sums[1].view(bias.shape)
    return d_x, d_weight, d_bias


def _shape(weight: Tensor, dtype: torch.dtype, rows: int) -> dict[str, Any]:
    """For a product with this many rows."""
    _, features, width = weight.shape
    shape = {"F": features, "W": width, "COLUMNS": 64, "DEPTH": 32, "PRECISION": precision(dtype), "num_stages": 3}
    return shape | ({"ROWS": 128, "num_warps": 8} if rows > 64 else {"ROWS": 64, "num_warps": 4})


def _mask(dropout: Scoring) -> tuple[Tensor, int, float] | None:
    return None if dropout.seed is None else (dropout.seed, dropout.threshold, dropout.scale)
