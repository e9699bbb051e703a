"""Additive graph attention: edge scores, sparse softmax and aggregation in one pass."""

import math
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hetkern.backend import choose, kernels
from hetkern.graph.adjacency import Adjacency
from hetkern.graph.handle import layout_of
from hetkern.graph.layout import Layout
from hetkern.ops.attention_weights import attention_by_edge, attention_weights, listed_edges_op
from hetkern.ops.checks import HALF, check_probability, check_tensor
from hetkern.ops.scoring import SEED_WORDS, Gradients, Scoring, Sums, draw_seed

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
        source_mask = torch.nn.functional.dropout(h.new_ones(*h.shape[:2], 1), dropout)
        h, dropout = h * source_mask, 0.0
    seed = draw_seed(adjacency.device) if dropout else None
    scoring = Scoring(negative_slope, dropout, seed, _by_head(edge_score), _by_head(edge_weight))

    if torch.compiler.is_compiling():
        out = attention_op(adjacency.handle, h, s_src, s_dst, *scoring, backend, torch.is_grad_enabled())[0]
    elif torch.is_grad_enabled() or forward_ad._current_level >= 0:  # a Function refuses a tangent, and drops none
        out = Attention.apply(adjacency, h, s_src, s_dst, *scoring, backend)
    else:
        out = _forward(adjacency.layout, h, s_src, s_dst, scoring, backend, train=False)[0]
    if not return_weights:
        return out

    edge_index, mask = listed_edges_op(adjacency.handle, adjacency.num_edges, s_src.detach(), seed, scoring.threshold)
    weights = attention_weights(edge_index, mask, s_src, s_dst, scoring)
    if source_mask is not None:
        weights = weights * source_mask[edge_index[0], :, 0]
    return out, weights.to(_sum_dtype(h))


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
        out, sums = _forward(adjacency.layout, h, s_src, s_dst, scoring, backend, any(ctx.needs_input_grad))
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
            d = _differentiable_backward(ctx.layout, grad, h, s_src, s_dst, scoring)
        else:
            d = _backward(ctx.layout, grad, h, s_src, s_dst, scoring, Sums(*sums), backend)
        return None, d.h, d.s_src, d.s_dst, None, None, None, d.edge_score, d.edge_weight, None


def _forward(
    layout: Layout,
    h: Tensor,
    s_src: Tensor,
    s_dst: Tensor,
    scoring: Scoring,
    backend: str | None,
    train: bool,
) -> tuple[Tensor, Sums | None]:
    _check(layout, h, s_src, s_dst, scoring)
    name = choose(backend, layout.device, h.dtype)
    if not (layout.by_dst.num_edges and h.numel()):
        out = h.new_zeros(layout.num_dst, *h.shape[1:])
        exact = torch.zeros_like(out, dtype=_sum_dtype(h))
        return out, Sums(exact, exact.clone(), exact.new_zeros(len(out), 2, h.shape[1])) if train else None
    layout, *arguments = _as_backends_take(layout, h, s_src, s_dst, scoring)
    return kernels(name, "attention").attention_fwd(layout, *arguments, train)


def _backward(
    layout: Layout,
    grad: Tensor,
    h: Tensor,
    s_src: Tensor,
    s_dst: Tensor,
    scoring: Scoring,
    sums: Sums,
    backend: str | None,
) -> Gradients:
    """Autograd rounds each gradient to its input's dtype, and sums that of an [edges, 1] term over heads."""
    layout, h, s_src, s_dst, scoring = _as_backends_take(layout, h, s_src, s_dst, scoring)
    if not (layout.by_dst.num_edges and h.numel()):
        zeros: list[Any] = [x if x is None else torch.zeros_like(x) for x in (h, s_src, s_dst, *scoring.edge_terms)]
        return Gradients(*zeros)
    module = kernels(choose(backend, layout.device, h.dtype), "attention")
    return module.attention_bwd(layout, grad.contiguous(), h, s_src, s_dst, scoring, sums)


def _differentiable_backward(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring
) -> Gradients:
    # Views keep the inputs' gradients apart where one is computed from another, or is given twice.
    inputs: Any = [x if x is None else x.view_as(x) for x in (h, s_src, s_dst, *scoring.edge_terms)]
    h, s_src, s_dst, edge_score, edge_weight = inputs
    out = attention_by_edge(layout, h, s_src, s_dst, scoring._replace(edge_score=edge_score, edge_weight=edge_weight))
    wanted = [x is not None and x.requires_grad for x in inputs]
    leaves = [x for x, want in zip(inputs, wanted, strict=True) if want]
    found: Any = iter(torch.autograd.grad(out, leaves, grad, create_graph=True))
    return Gradients(*(next(found) if want else None for want in wanted))  # type: ignore[arg-type]


def _as_backends_take(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring
) -> tuple[Layout, Tensor, Tensor, Tensor, Scoring]:
    dtype = _sum_dtype(h)
    if scoring.has_edge_terms:
        layout = layout if layout.bicliques is None else layout.kept_expanded
        score, weight = (
            x if x is None else x.to(dtype).expand(-1, h.shape[1]).contiguous() for x in scoring.edge_terms
        )
        scoring = scoring._replace(edge_score=score, edge_weight=weight)
    if s_src.dtype != dtype or s_dst.dtype != dtype:
        s_src, s_dst = s_src.to(dtype), s_dst.to(dtype)
    return layout, h.contiguous(), s_src.contiguous(), s_dst.contiguous(), scoring


def _sum_dtype(h: Tensor) -> torch.dtype:
    return torch.float64 if h.dtype == torch.float64 else torch.float32


def _by_head(term: Tensor | None) -> Tensor | None:
    return term[:, None] if isinstance(term, Tensor) and term.dim() == 1 else term


def _check_adjacency(adjacency: Adjacency) -> None:
    if not isinstance(adjacency, Adjacency):
        came = type(adjacency).__name__
        raise TypeError(f"adjacency must be a hetkern.Adjacency (see Adjacency.from_edge_index), got {came}")


def _check(layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring) -> None:
    device = layout.device
    check_tensor("h", h, (layout.num_src, "heads", "width"), device)
    heads, dtypes = h.shape[1], (torch.float64,) if h.dtype == torch.float64 else (torch.float32, *HALF)
    check_tensor("s_src", s_src, (layout.num_src, heads), device, dtypes)
    check_tensor("s_dst", s_dst, (layout.num_dst, heads), device, dtypes)
    for name, term in ("edge_score", scoring.edge_score), ("edge_weight", scoring.edge_weight):
        if term is not None:
            for_all_heads = isinstance(term, Tensor) and term.shape[1:] == (1,)
            check_tensor(name, term, (layout.num_edges, 1 if for_all_heads else heads), device, dtypes)
    if scoring.seed is not None:
        check_probability("dropout", scoring.dropout)
        check_tensor("seed", scoring.seed, (SEED_WORDS,), device, (torch.int32,))
        if not scoring.seed.is_contiguous():
            raise ValueError("seed must be contiguous")
    if not math.isfinite(scoring.slope):
        raise ValueError(f"negative_slope must be finite, got {scoring.slope}")


# The same two passes as registered ops, for torch.compile: tracing a Function there gives wrong gradients when
# one tensor is passed twice. The dispatcher would double the cost of a small eager call, so those skip it.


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
    out, sums = _forward(layout_of(handle), h, s_src, s_dst, scoring, backend, train)
    return [out] if sums is None else [out, *(sums if h.dtype in HALF else sums[1:])]


@attention_op.register_fake
def _(handle: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, *rest: Any) -> list[Tensor]:
    check_tensor("h", h, ("num_src", "heads", "width"), h.device)
    out, train = h.new_empty(s_dst.shape[0], *h.shape[1:]), rest[-1]
    wide = [torch.empty_like(out, dtype=_sum_dtype(h)) for _ in range(2 if h.dtype in HALF else 1)]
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
    gradients = _backward(layout_of(handle), grad, h, s_src, s_dst, scoring, kept, backend)
    return [d for d in gradients if d is not None]


@_attention_bwd_op.register_fake
def _(handle: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, seed: Tensor | None, *rest: Any) -> list[Tensor]:
    scores = [x for x in (s_src, s_dst, *rest[:2]) if x is not None]
    return [h.new_empty(h.shape), *(h.new_empty(x.shape[0], h.shape[1], dtype=_sum_dtype(h)) for x in scores)]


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
