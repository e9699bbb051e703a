"""Attention in plain torch, a chunk of edges at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hetkern.graph.edge_softmax import add_rows, widest
from hetkern.graph.layout import Edges, Layout
from hetkern.ops.scoring import Gradients, Scoring, Sums

_CHUNK_ELEMENTS = 1 << 22


def kept(edges: Edges, heads: int, seed: Tensor, threshold: int) -> Tensor:
    """bool [edges, heads]: the dropout mask. `csrc/attention.h` and `kernels/attention.py` give the same bits.

    The seed's words are the multipliers, so which edges happen to collide changes with every seed.
    """
    odd = seed | 1
    x = edges.dst * odd[0] + edges.src * odd[1] + seed[4]
    if edges.salt is not None:
        x += edges.salt * odd[3]
    x = x[:, None] + torch.arange(heads, dtype=torch.int32, device=x.device) * odd[2]
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x >= threshold


def attention_fwd(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, train: bool
) -> tuple[Tensor, Sums | None]:
    top = torch.full_like(s_dst, torch.finfo(s_dst.dtype).min)
    for edges, x, tilt in _scores(layout, h, s_src, s_dst, scoring):
        top.scatter_reduce_(0, edges.dst.long()[:, None].expand_as(x), x * tilt, "amax")
    mass = h.new_zeros(2, *s_dst.shape, 1, dtype=widest(h.device))
    total = mass.new_zeros(2, *s_dst.shape, h.shape[2])
    for edges, x, tilt in _scores(layout, h, s_src, s_dst, scoring):
        p = (x * tilt - top[edges.dst]).exp()
        factor = _dropout(edges, p, scoring) * _edge_weight(edges, scoring)
        message = (p * factor)[..., None] * h[edges.src]
        for side, on_side in enumerate([x > 0, ~(x > 0)]):
            add_rows(mass[side], edges.dst, (p * on_side)[..., None])
            add_rows(total[side], edges.dst, message * on_side[..., None])
    inverse = torch.where(mass.sum(0) == 0, 0.0, 1 / mass.sum(0))
    exact = (total.sum(0) * inverse).to(s_dst.dtype)
    if not train:
        return exact.to(h.dtype), None
    lean = (total[0] * mass[1] - total[1] * mass[0]) * inverse * inverse
    stats = torch.stack([top, inverse[..., 0].to(top.dtype)], 1)
    return exact.to(h.dtype), Sums(exact, lean.to(exact.dtype), stats)


def attention_bwd(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, sums: Sums
) -> Gradients:
    grad, dtype = grad.to(s_dst.dtype), widest(h.device)
    delta, (top, inverse) = (grad * sums.exact).sum(2), sums.stats.unbind(1)
    d_h, d_src = torch.zeros_like(h, dtype=dtype), torch.zeros_like(s_src, dtype=dtype)
    d_score, d_weight = scoring.empty_edge_gradients()
    for edges, x, tilt in _scores(layout, h, s_src, s_dst, scoring):
        p, g = (x * tilt - top[edges.dst]).exp() * inverse[edges.dst], grad[edges.dst]
        dropped, weight = p * _dropout(edges, p, scoring), _edge_weight(edges, scoring)
        along = dropped * (g * h[edges.src]).sum(2)
        d_x = tilt * (along * weight - p * delta[edges.dst])
        add_rows(d_h, edges.src, (dropped * weight)[..., None] * g)
        add_rows(d_src, edges.src, d_x)
        for gradient, value in (d_score, d_x), (d_weight, along):
            if gradient is not None:
                gradient[edges.place] = value
    d_dst = (1 - scoring.slope) * (grad * sums.lean).sum(2)
    return Gradients(d_h.to(h.dtype), d_src.to(s_src.dtype), d_dst, d_score, d_weight)


def _scores(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring
) -> Iterator[tuple[Edges, Tensor, Tensor]]:
    """Each chunk of edges, its scores before the LeakyReLU, and the LeakyReLU's slope there."""
    chunk = max(1, _CHUNK_ELEMENTS // h[0].numel())
    for edges in layout.edges(salted=scoring.seed is not None, chunk=chunk):
        x = s_src[edges.src] + s_dst[edges.dst]
        if scoring.edge_score is not None:
            x += scoring.edge_score[edges.place]
        yield edges, x, torch.full_like(x, scoring.slope).masked_fill_(x > 0, 1.0)


def _dropout(edges: Edges, p: Tensor, scoring: Scoring) -> Tensor | float:
    if scoring.seed is None:
        return 1.0
    return kept(edges, p.shape[1], scoring.seed, scoring.threshold).to(p.dtype) * scoring.scale


def _edge_weight(edges: Edges, scoring: Scoring) -> Tensor | float:
    return 1.0 if scoring.edge_weight is None else scoring.edge_weight[edges.place]
