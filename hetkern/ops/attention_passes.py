"""Attention's two passes without autograd: checks, empty inputs and the choice of backend."""

import math
from typing import Any

import torch
from torch import Tensor

from hetkern.backend import choose, kernels
from hetkern.graph.layout import Layout
from hetkern.ops.checks import HALF, check_probability, check_tensor
from hetkern.ops.plain.attention_weights import attention_by_edge
from hetkern.ops.recompute import recomputed_gradients
from hetkern.ops.scoring import SEED_WORDS, Gradients, Scoring, Sums


def forward_pass(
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
        exact = torch.zeros_like(out, dtype=sum_dtype(h))
        return out, Sums(exact, exact.clone(), exact.new_zeros(len(out), 2, h.shape[1])) if train else None
    layout, *arguments = _as_backends_take(layout, h, s_src, s_dst, scoring)
    return kernels(name, "attention").attention_fwd(layout, *arguments, train)


def backward_pass(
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


def differentiable_backward_pass(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring
) -> Gradients:
    def twin(h: Tensor, s_src: Tensor, s_dst: Tensor, score: Tensor | None, weight: Tensor | None) -> list[Tensor]:
        return [attention_by_edge(layout, h, s_src, s_dst, scoring._replace(edge_score=score, edge_weight=weight))]

    return Gradients(*recomputed_gradients(twin, (h, s_src, s_dst, *scoring.edge_terms), [grad]))


def _as_backends_take(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring
) -> tuple[Layout, Tensor, Tensor, Tensor, Scoring]:
    dtype = sum_dtype(h)
    if scoring.has_edge_terms:
        layout = layout.explicit
        score, weight = (
            x if x is None else x.to(dtype).expand(-1, h.shape[1]).contiguous() for x in scoring.edge_terms
        )
        scoring = scoring._replace(edge_score=score, edge_weight=weight)
    if s_src.dtype != dtype or s_dst.dtype != dtype:
        s_src, s_dst = s_src.to(dtype), s_dst.to(dtype)
    return layout, h.contiguous(), s_src.contiguous(), s_dst.contiguous(), scoring


def sum_dtype(h: Tensor) -> torch.dtype:
    return torch.float64 if h.dtype == torch.float64 else torch.float32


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
