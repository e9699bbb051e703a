"""Input dropout and projection on `csrc/cpu/project.cpp`, in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.sparse_features import SparseFeatures
from hetkern.ops.padding import floats
from hetkern.ops.scoring import Scoring

_native = torch.ops.hetkern_cpu


def sum_bags(x: SparseFeatures, table: Tensor, bias: Tensor | None, dropout: Scoring, by_node: bool) -> Tensor:
    (indptr, indices, values, _), table = x.by_node if by_node else x.by_feature, floats(table)
    out = table.new_empty(table.shape[0], indptr.shape[0] - 1, table.shape[2])
    bias = None if bias is None else floats(bias)
    _native.sum_bags(indptr, indices, floats(values), table, bias, *_mask(dropout), by_node, out)
    return out


def project_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, dropout: Scoring, dtype: torch.dtype
) -> tuple[Any, Any]:
    x, (copies, _, width) = floats(x), weight.shape
    out = x.new_empty(copies, len(x), width)
    for copy, own in enumerate(weight.float().mT):
        _native.project_fwd(x, own, None if bias is None else floats(bias[copy]), *_mask(dropout), copy, out[copy])
    return (out.to(dtype),), ()


def project_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Sequence[bool], x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Any, ...]:
    x, grad, (_, dropout, _), (copies, features, width) = floats(x), floats(grads[0]), rest, weight.shape
    d_x = torch.empty_like(x) if needed[0] else None
    d_weight, d_bias = x.new_empty(copies, width, features), x.new_empty(copies, width)
    for copy, own in enumerate(weight.float().mT):
        _native.project_bwd(x, own, grad[copy], *_mask(dropout), copy, d_x, d_weight[copy], d_bias[copy])
    return d_x, d_weight.mT, d_bias if needed[2] else None


def _mask(dropout: Scoring) -> tuple[Tensor | None, float, int]:
    return dropout.seed, dropout.scale, dropout.threshold
