"""A linear classifier fused with cross-entropy. The logits never reach memory."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from hetkern.kernels.launch import launchable
from hetkern.kernels.tiles import (
    add_linear_gradients,
    cdiv,
    linear,
    linear_shape,
    load_rows,
    new_partial,
    own_row,
    programs,
    store_rows,
    totals,
)


@launchable(do_not_specialize=["nodes"])
def classifier_loss_fwd_kernel(
    z: tl.tensor,  # [nodes, W]
    layer: tl.tuple,  # weight [UNITS, W], bias [UNITS]: a unit for each class
    labels: tl.tensor,  # [nodes]
    normalisers: tl.tensor,  # [nodes]: the log-sum-exp of the logits
    partial: tl.tensor,  # [2, programs]: the loss, and the number of labelled nodes
    nodes: tl.tensor,
    UNITS: tl.constexpr,
    W: tl.constexpr,
    WP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """loss = the sum over labelled nodes of logsumexp(logits) - logits[label], BLOCK classes at a time."""
    loss, count = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(nodes, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        label = tl.minimum(tl.load(labels + row, row < nodes, -1), UNITS).to(tl.int32)
        rows = load_rows(z, row, label >= 0, W, WP)
        top, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        picked = tl.where(label < UNITS, 0.0, float("nan"))
        for first in range(0, UNITS, BLOCK):
            unit = first + tl.arange(0, BLOCK)
            logits, _ = linear(rows, layer, unit, UNITS, W, PRECISION)
            picked += tl.sum(tl.where(unit[None, :] == label[:, None], logits, 0.0), 1)
            logits = tl.where(unit[None, :] < UNITS, logits, float("-inf"))
            higher = tl.maximum(top, tl.max(logits, 1))
            mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
            top = higher
        tl.store(normalisers + row, top + tl.log(mass), row < nodes)
        loss += tl.where(label >= 0, top - picked + tl.log(mass), 0.0)
        count += (label >= 0).to(tl.float32)
    tl.store(partial + tl.program_id(0), tl.sum(loss))
    # Too small to show beside 1, and it makes the mean of no nodes 0.
    tl.store(partial + tl.num_programs(0) + tl.program_id(0), tl.sum(count) + 1e-20)


@launchable(do_not_specialize=["nodes"])
def classifier_loss_bwd_kernel(
    grad: tl.tensor,  # a scalar
    sums: tl.tensor,  # the loss and the number of labelled nodes; None where the loss is not a mean
    z: tl.tensor,
    layer: tl.tuple,
    labels: tl.tensor,
    normalisers: tl.tensor,
    d_z: tl.tensor,
    partial: tl.tensor,  # [programs, size]: d_weight, d_bias
    size: tl.tensor,
    nodes: tl.tensor,
    UNITS: tl.constexpr,
    W: tl.constexpr,
    WP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Recomputes the logits, whose gradient is softmax - onehot(label)."""
    own, scale = own_row(partial, size), tl.load(grad)
    if sums is not None:
        scale /= tl.maximum(tl.load(sums + 1), 1.0)
    for tile in tl.range(tl.program_id(0), tl.cdiv(nodes, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)
        label = tl.minimum(tl.load(labels + row, row < nodes, -1), UNITS).to(tl.int32)
        rows, normaliser = load_rows(z, row, label >= 0, W, WP), tl.load(normalisers + row, row < nodes, 0.0)
        d_rows = tl.zeros([ROWS, WP], tl.float32)
        for first in range(0, UNITS, BLOCK):
            unit = first + tl.arange(0, BLOCK)
            logits, weight = linear(rows, layer, unit, UNITS, W, PRECISION)
            d_logits = tl.exp(logits - normaliser[:, None]) - (unit[None, :] == label[:, None]).to(tl.float32)
            d_logits = tl.where((label[:, None] >= 0) & (unit[None, :] < UNITS), d_logits * scale, 0.0)
            d_rows += tl.dot(d_logits, weight, input_precision=PRECISION)
            add_linear_gradients(own, d_logits, rows, unit, UNITS, W, PRECISION)
        store_rows(d_z, row, d_rows, row < nodes, W)


def classifier_loss_fwd(z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool) -> tuple[Any, Any]:
    count, shape = _launch(z, weight, backward=False)
    normalisers, partial = z.new_empty(z.shape[0], dtype=torch.float32), z.new_empty(2, count, dtype=torch.float32)
    with torch.cuda.device_of(z):
        classifier_loss_fwd_kernel[(count,)](
            z, (weight.contiguous(), bias.contiguous()), labels.contiguous(), normalisers, partial, z.shape[0], **shape
        )
    sums = partial.sum(1)
    return (sums[0] / sums[1] if mean else sums[0].clone(),), (normalisers, sums)


def classifier_loss_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Any, z: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, mean: bool
) -> tuple[Tensor | None, ...]:
    (normalisers, sums), (count, shape) = kept, _launch(z, weight, backward=True)
    sizes = [weight.numel(), bias.numel()]
    d_z, partial = torch.empty_like(z), new_partial(count, sizes, z)
    with torch.cuda.device_of(z):
        classifier_loss_bwd_kernel[(partial.shape[0],)](
            grads[0],
            sums if mean else None,
            z,
            (weight.contiguous(), bias.contiguous()),
            labels.contiguous(),
            normalisers,
            d_z,
            partial,
            partial.shape[1],
            z.shape[0],
            **shape,
        )
    d_weight, d_bias = totals(partial, sizes)
    return d_z, d_weight.view(weight.shape), d_bias, None


def _launch(z: Tensor, weight: Tensor, backward: bool) -> tuple[int, dict[str, Any]]:
    shape = linear_shape(z, weight.shape[0], backward)
    return programs(cdiv(z.shape[0], shape["ROWS"]), z.device, each=2 if backward else 6), shape
