"""The attention op edge by edge, for what the fused kernels never hold: weights and second derivatives."""

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.edge_softmax import edge_softmax
from hetkern.graph.handle import layout_of
from hetkern.graph.layout import Layout
from hetkern.graph.repeated_rows import add_rows, take_rows
from hetkern.ops.plain.attention import kept
from hetkern.ops.scoring import Scoring


def listed_edges(layout: Layout, heads: int, seed: Tensor | None, threshold: int) -> tuple[Tensor, Tensor]:
    """The edge index in the caller's order, and the [edges, heads] dropout mask (empty without a seed)."""
    layout.check_room(16 + 48 * heads)  # the weights go through several float64 steps
    mask = torch.empty(layout.num_edges, 0 if seed is None else heads, dtype=torch.bool, device=layout.device)
    if seed is not None:
        for edges in layout.edges(salted=True):
            mask[edges.place] = kept(edges, heads, seed, threshold)
    return layout.edge_index(), mask


@torch.library.custom_op("hetkern::listed_edges", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def listed_edges_op(
    handle: Tensor, num_edges: int, scores: Tensor, seed: Tensor | None, threshold: int
) -> tuple[Tensor, Tensor]:
    return listed_edges(layout_of(handle), scores.shape[1], seed, threshold)


@listed_edges_op.register_fake
def _(handle: Tensor, num_edges: int, scores: Tensor, seed: Tensor | None, threshold: int) -> tuple[Tensor, Tensor]:
    mask = scores.new_empty(num_edges, 0 if seed is None else scores.shape[1], dtype=torch.bool)
    return scores.new_empty(2, num_edges, dtype=torch.int64), mask


def attention_weights(
    s_src: Tensor,
    s_dst: Tensor,
    edge_score: Tensor | None,
    edge_weight: Tensor | None,
    adjacency: Adjacency,
    scoring: Scoring,
    source_mask: Tensor | None,
) -> tuple[Tensor]:
    handle, count = adjacency.handle, adjacency.num_edges
    edge_index, mask = listed_edges_op(handle, count, s_src.detach(), scoring.seed, scoring.threshold)
    weights = _weights(edge_index, mask, s_src, s_dst, scoring._replace(edge_score=edge_score, edge_weight=edge_weight))
    return (weights if source_mask is None else weights * source_mask[edge_index[0]],)


def _weights(edge_index: Tensor, mask: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring) -> Tensor:
    """[edges, heads]: the factor on each edge's message, after dropout and `edge_weight`."""
    weights = edge_softmax(edge_index, s_src, s_dst, scoring.slope, scoring.edge_score)
    if scoring.seed is not None:
        weights = weights * mask * scoring.scale
    return weights if scoring.edge_weight is None else weights * scoring.edge_weight


def attention_by_edge(layout: Layout, h: Tensor, s_src: Tensor, s_dst: Tensor, scoring: Scoring) -> Tensor:
    """The op's output, differentiable any number of times."""
    edge_index, mask = listed_edges(layout, h.shape[1], scoring.seed, scoring.threshold)
    weights = _weights(edge_index, mask, s_src, s_dst, scoring)
    messages = weights[..., None] * take_rows(h.to(weights.dtype), edge_index[0])
    return add_rows(messages.new_zeros(layout.num_dst, *h.shape[1:]), edge_index[1], messages).to(h.dtype)
