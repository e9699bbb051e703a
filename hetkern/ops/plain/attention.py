"""Attention in plain torch, a chunk of edges at a time."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from hetkern.graph.layout import Edges, Layout
from hetkern.graph.repeated_rows import add_rows, widest
from hetkern.ops.scoring import Gradients, Scoring, Sums

# The forward pass reads the scores twice. Up to this many are held in between, and more are worked out again.
_HELD_SCORES = 1 << 21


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
    top, dtype = torch.full_like(s_dst, torch.finfo(s_dst.dtype).min), widest(h.device)
    scores = functools.partial(_scores, layout, h, s_src, s_dst, scoring)
    held = list(scores()) if layout.num_edges * h.shape[1] <= _HELD_SCORES else None
    for _, _, dst, x in held or scores():
        top.scatter_reduce_(0, dst[:, None].expand_as(x), leaky_relu(x, scoring.slope), "amax")
    # Over all of a row's edges and, in training, over those with a positive score.
    mass = h.new_zeros(1 + train, *s_dst.shape, dtype=dtype)
    total = mass.new_zeros(1 + train, *s_dst.shape, h.shape[2])
    for edges, src, dst, x in held or scores():
        p = leaky_relu(x, scoring.slope).sub_(top.index_select(0, dst)).exp_().to(dtype)
        weight = _weighted(_dropped(p, edges, scoring), edges, scoring)
        message = h.index_select(0, src).to(dtype).mul_(weight[..., None])
        add_rows(mass[0], dst, p)
        add_rows(total[0], dst, message)
        if train:
            positive = (x > 0).to(dtype)
            add_rows(mass[1], dst, p * positive)
            add_rows(total[1], dst, message.mul_(positive[..., None]))
    inverse = torch.where(mass[0] == 0, 0.0, 1 / mass[0])
    mean = total[0] * inverse[..., None]
    exact = mean.to(s_dst.dtype)
    if not train:
        return exact.to(h.dtype), None
    lean = total[1].addcmul_(mean, mass[1, ..., None], value=-1) * inverse[..., None]
    stats = torch.stack([top, inverse.to(top.dtype)], 1)
    return exact.to(h.dtype), Sums(exact, lean.to(exact.dtype), stats)


def attention_bwd(
    layout: Layout, grad: Tensor, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring, sums: Sums
) -> Gradients:
    grad, dtype = grad.to(s_dst.dtype), widest(h.device)
    by_dst = torch.cat([sums.stats, (grad * sums.exact).sum(2)[:, None]], 1)
    d_h, d_src = torch.zeros_like(h, dtype=dtype), torch.zeros_like(s_src, dtype=dtype)
    d_score, d_weight = scoring.empty_edge_gradients()
    for edges, src, dst, x in _scores(layout, h, s_src, s_dst, scoring):
        (top, inverse, delta), g = by_dst.index_select(0, dst).unbind(1), grad.index_select(0, dst)
        p = (leaky_relu(x, scoring.slope) - top).exp_() * inverse
        dropped = _dropped(p, edges, scoring)
        along = dropped * h.index_select(0, src).to(g.dtype).mul_(g).sum(2)
        d_x = _weighted(along, edges, scoring) - p * delta
        d_x = torch.where(x > 0, d_x, d_x * scoring.slope)
        add_rows(d_h, src, g.mul_(_weighted(dropped, edges, scoring)[..., None]))
        add_rows(d_src, src, d_x)
        for gradient, value in (d_score, d_x), (d_weight, along):
            if gradient is not None:
                gradient[edges.place] = value
    d_dst = (1 - scoring.slope) * (grad * sums.lean).sum(2)
    return Gradients(d_h.to(h.dtype), d_src.to(s_src.dtype), d_dst, d_score, d_weight)


def _scores(
    layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring
) -> Iterator[tuple[Edges, Tensor, Tensor, Tensor]]:
    """Each chunk of edges, its ends as int64, which torch's scatter ops need for speed, and its raw scores."""
    elements = 1 << (20 if h.is_cpu else 22)  # few enough for a CPU's cache; enough to hide a GPU's launches
    chunk = max(1, elements // h[0].numel())
    for edges in layout.edges(salted=scoring.seed is not None, chunk=chunk):
        src, dst = edges.src.long(), edges.dst.long()
        x = s_src.index_select(0, src) + s_dst.index_select(0, dst)
        if scoring.edge_score is not None:
            x += scoring.edge_score[edges.place]
        yield edges, src, dst, x


def _dropped(p: Tensor, edges: Edges, scoring: Scoring) -> Tensor:
    if scoring.seed is None:
        return p
    return p * (kept(edges, p.shape[1], scoring.seed, scoring.threshold).to(p.dtype) * scoring.scale)


def _weighted(p: Tensor, edges: Edges, scoring: Scoring) -> Tensor:
    return p if scoring.edge_weight is None else p * scoring.edge_weight[edges.place]
