"""Attention as registered ops, for torch.compile.

Tracing a Function there gives wrong gradients when one tensor is passed twice. The dispatcher would double the cost of
a small eager call, so those skip it.
"""

from typing import Any

import torch
from torch import Tensor

from hetkern.graph.handle import layout_of
from hetkern.ops.attention_passes import backward_pass, forward_pass, sum_dtype
from hetkern.ops.checks import HALF, check_tensor
from hetkern.ops.scoring import Scoring, Sums


@torch.library.custom_op("hetkern::attention", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def attention_op(
    handle: Tensor,
    h: Tensor,
    s_src: Tensor,
    s_dst: Tensor,
    slope: float,
    dropout: float,
    seed: Tensor | None,
    edge_score: Tensor | None,
    edge_weight: Tensor | None,
    backend: str | None,
    train: bool,
) -> list[Tensor]:
    """The output, then with `train` the sums, less the exact output where the output is exact itself."""
    scoring = Scoring(slope, dropout, seed, edge_score, edge_weight)
    out, sums = forward_pass(layout_of(handle), h, s_src, s_dst, scoring, backend, train)
    return [out] if sums is None else [out, *(sums if h.dtype in HALF else sums[1:])]


@attention_op.register_fake
def _(handle: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, *rest: Any) -> list[Tensor]:
    check_tensor("h", h, ("num_src", "heads", "width"), h.device)
    out, train = h.new_empty(s_dst.shape[0], *h.shape[1:]), rest[-1]
    wide = [torch.empty_like(out, dtype=sum_dtype(h)) for _ in range(2 if h.dtype in HALF else 1)]
    return [out, *wide, wide[0].new_empty(out.shape[0], 2, h.shape[1])] if train else [out]


@torch.library.custom_op("hetkern::attention_bwd", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attention_bwd_op(
    handle: Tensor,
    h: Tensor,
    s_src: Tensor,
    s_dst: Tensor,
    seed: Tensor | None,
    edge_score: Tensor | None,
    edge_weight: Tensor | None,
    sums: list[Tensor],
    grad: Tensor,
    slope: float,
    dropout: float,
    backend: str | None,
) -> list[Tensor]:
    scoring = Scoring(slope, dropout, seed, edge_score, edge_weight)
    kept = Sums(*(x.contiguous() for x in sums))
    gradients = backward_pass(layout_of(handle), grad, h, s_src, s_dst, scoring, kept, backend)
    return [d for d in gradients if d is not None]


@_attention_bwd_op.register_fake
def _(handle: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, seed: Tensor | None, *rest: Any) -> list[Tensor]:
    scores = [x for x in (s_src, s_dst, *rest[:2]) if x is not None]
    return [h.new_empty(h.shape), *(h.new_empty(x.shape[0], h.shape[1], dtype=sum_dtype(h)) for x in scores)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    handle, h, s_src, s_dst, slope, dropout, seed, edge_score, edge_weight, backend, train = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.settings = slope, dropout, backend
    ctx.save_for_backward(handle, h, s_src, s_dst, seed, edge_score, edge_weight, *(output[-3:] if train else ()))


def _registered_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved, (slope, dropout, backend) = ctx.saved_tensors, ctx.settings
    inputs, sums = saved[:7], list(saved[7:])
    if not sums:  # a program that was exported without gradients
        sums = attention_op(*inputs[:4], slope, dropout, *inputs[4:], backend, True)[-3:]
    d = iter(_attention_bwd_op(*inputs, sums, grads[0], slope, dropout, backend))
    d_nodes = next(d), next(d), next(d)
    return None, *d_nodes, None, None, None, *(x if x is None else next(d) for x in inputs[-2:]), None, None


attention_op.register_autograd(_registered_backward, setup_context=_save)
