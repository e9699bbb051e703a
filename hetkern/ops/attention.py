"""Additive graph attention: edge scores, sparse softmax and aggregation in one pass."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hetkern.graph.adjacency import Adjacency
from hetkern.ops.attention_passes import backward_pass, differentiable_backward_pass, forward_pass, sum_dtype
from hetkern.ops.attention_registered import attention_op
from hetkern.ops.attention_weights import attention_weights
from hetkern.ops.checks import check_probability, check_tensor
from hetkern.ops.scoring import Scoring, Sums, draw_seed

DropoutBy = Literal["edge", "source"]


@overload
def attention(
    adjacency: Adjacency,
    h: Tensor,
    s_src: Tensor,
    s_dst: Tensor,
    negative_slope: float = ...,
    dropout: float = ...,
    dropout_by: DropoutBy = ...,
    backend: str | None = ...,
    *,
    edge_score: Tensor | None = ...,
    edge_weight: Tensor | None = ...,
    return_weights: Literal[False] = ...,
) -> Tensor: ...


@overload
def attention(*args: Any, return_weights: Literal[True], **kwargs: Any) -> tuple[Tensor, Tensor]: ...


def attention(  # type: ignore[misc]
    adjacency: Adjacency,
    h: Tensor,
    s_src: Tensor,
    s_dst: Tensor,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    dropout_by: DropoutBy = "edge",
    backend: str | None = None,
    *,
    edge_score: Tensor | None = None,
    edge_weight: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """For each destination i and head, the sum over its sources j of alpha_ij * h[j].

        alpha_ij = softmax over j of LeakyReLU(s_src[j] + s_dst[i] + edge_score_ij), times edge_weight_ij

    A destination with no edge, or whose scores are all -inf, gets zeros. Sums are kept in float32 or better.

    Args:
        adjacency: the edges.
        h: [num_src, heads, width]. The result has its dtype, under autocast too.
        s_src: [num_src, heads].
        s_dst: [num_dst, heads].
        negative_slope: of the LeakyReLU.
        dropout: the share of weights set to 0 after the softmax; the rest are scaled by 1 / (1 - dropout).
        dropout_by: "edge" draws for each edge and head. "source" draws for each source and head, which gives
            each destination the same distribution and lets bicliques be scanned.
        backend: one of `hetkern.backends()`; by default the fastest for the tensors' device.
        edge_score, edge_weight: [num_edges] or [num_edges, heads], in the order of `adjacency.edge_index()`.
        return_weights: also return alpha, [num_edges, heads] in that order, after dropout and differentiable.

    Returns:
        [num_dst, heads, width], and alpha if asked for.
    """
    _check_adjacency(adjacency)
    check_probability("dropout", dropout)
    if dropout_by not in ("edge", "source"):
        raise ValueError(f"dropout_by must be 'edge' or 'source', got {dropout_by!r}")
    source_mask = None
    if dropout and dropout_by == "source":
        check_tensor("h", h, (adjacency.num_src, "heads", "width"), adjacency.device)
        source_mask = torch.nn.functional.dropout(h.new_ones(h.shape[:2]), dropout)
        h, dropout = h * source_mask[..., None], 0.0
    seed = draw_seed(adjacency.device) if dropout else None
    scoring = Scoring(negative_slope, dropout, seed, _by_head(edge_score), _by_head(edge_weight))

    if torch.compiler.is_compiling():
        out = attention_op(adjacency.handle, h, s_src, s_dst, *scoring, backend, torch.is_grad_enabled())[0]
    elif torch.is_grad_enabled() or forward_ad._current_level >= 0:  # a Function refuses a tangent, and drops none
        out = Attention.apply(adjacency, h, s_src, s_dst, *scoring, backend)
    else:
        out = forward_pass(adjacency.layout, h, s_src, s_dst, scoring, backend, train=False)[0]
    if not return_weights:
        return out
    return out, attention_weights(adjacency, s_src, s_dst, scoring, source_mask, backend).to(sum_dtype(h))


class Attention(torch.autograd.Function):
    """The autograd Function behind `hetkern.attention`, with dropout by edge."""

    @staticmethod
    def forward(
        ctx: Any,
        adjacency: Adjacency,
        h: Tensor,
        s_src: Tensor,
        s_dst: Tensor,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        seed: Tensor | None = None,
        edge_score: Tensor | None = None,
        edge_weight: Tensor | None = None,
        backend: str | None = None,
    ) -> Tensor:
        _check_adjacency(adjacency)
        if dropout and seed is None:
            seed = draw_seed(adjacency.device)
        scoring = Scoring(negative_slope, dropout, seed, edge_score, edge_weight)
        out, sums = forward_pass(adjacency.layout, h, s_src, s_dst, scoring, backend, any(ctx.needs_input_grad))
        if sums is not None:
            ctx.layout, ctx.settings = adjacency.layout, (negative_slope, dropout, backend)
            ctx.save_for_backward(h, s_src, s_dst, seed, edge_score, edge_weight, *sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        h, s_src, s_dst, seed, edge_score, edge_weight, *sums = ctx.saved_tensors
        slope, dropout, backend = ctx.settings
        scoring = Scoring(slope, dropout, seed, edge_score, edge_weight)
        if torch.is_grad_enabled():
            d = differentiable_backward_pass(ctx.layout, grad, h, s_src, s_dst, scoring)
        else:
            d = backward_pass(ctx.layout, grad, h, s_src, s_dst, scoring, Sums(*sums), backend)
        return None, d.h, d.s_src, d.s_dst, None, None, None, d.edge_score, d.edge_weight, None


def _by_head(term: Tensor | None) -> Tensor | None:
    return term[:, None] if isinstance(term, Tensor) and term.dim() == 1 else term


def _check_adjacency(adjacency: Adjacency) -> None:
    if not isinstance(adjacency, Adjacency):
        came = type(adjacency).__name__
        raise TypeError(f"adjacency must be a hetkern.Adjacency (see Adjacency.from_edge_index), got {came}")
