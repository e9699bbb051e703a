"""Input dropout and projection on `csrc/cpu/project.cpp`, in float32.

Dense features are masked a few rows at a time, so the masked copy stays in the cache and is never stored whole.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.sparse_features import SparseFeatures
from hetkern.ops.padding import floats
from hetkern.ops.scoring import Scoring

_native = torch.ops.hetkern_cpu
_ELEMENTS_A_THREAD = 1 << 17


def sum_bags(x: SparseFeatures, table: Tensor, bias: Tensor | None, dropout: Scoring, by_node: bool) -> Tensor:
    indptr, indices, values, _ = x.by_node if by_node else x.by_feature
    out = table.new_empty(table.shape[0], indptr.shape[0] - 1, table.shape[2])
    mask = dropout.seed, dropout.scale, dropout.threshold
    _native.sum_bags(
        indptr, indices, floats(values), table, None if bias is None else floats(bias), *mask, by_node, out
    )
    return out


def project_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, dropout: Scoring, dtype: torch.dtype
) -> tuple[Any, Any]:
    out = x.new_empty(weight.shape[0], x.shape[0], weight.shape[2])
    for copy, rows, masked in _masked_runs(x, weight.shape[0], dropout):
        torch.mm(masked, weight[copy], out=out[copy, rows])
    return (out if bias is None else out.add_(bias[:, None]),), ()


def project_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Sequence[bool], x: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    (grad,), (_, dropout, _) = grads, rest
    d_x, d_weight = x.new_zeros(x.shape) if needed[0] else None, weight.new_zeros(weight.shape)
    for copy, rows, masked in _masked_runs(x, weight.shape[0], dropout):
        d_weight[copy].addmm_(masked.T, grad[copy, rows])
        if d_x is not None:
            torch.mm(grad[copy, rows], weight[copy].T, out=masked)
            d_x[rows] += _drop(masked, rows.start, copy, dropout, masked)
    return d_x, d_weight, grad.sum(1) if needed[2] else None


def _masked_runs(x: Tensor, copies: int, dropout: Scoring) -> Iterator[tuple[int, slice, Tensor]]:
    """Each run of rows under each copy's mask, in one buffer."""
    count = max(256, _ELEMENTS_A_THREAD * torch.get_num_threads() // x.shape[1])
    buffer = x.new_empty(min(count, x.shape[0]), x.shape[1])
    for first in range(0, x.shape[0], count):
        run = x[first : first + count].contiguous()
        for copy in range(copies):
            yield copy, slice(first, first + count), _drop(run, first, copy, dropout, buffer[: run.shape[0]])


def _drop(x: Tensor, first_node: int, copy: int, dropout: Scoring, out: Tensor) -> Tensor:
    _native.drop_features(x, first_node, copy, dropout.seed, dropout.scale, dropout.threshold, out)
    return out
