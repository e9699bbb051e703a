"""Attention's weights on `csrc/cpu/attention_weights.cpp`, in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.ops.cpu.attention import tensors_of
from hetkern.ops.padding import floats
from hetkern.ops.scoring import Scoring

_native = torch.ops.hetkern_cpu


def attention_weights_fwd(s_src: Tensor, s_dst: Tensor, *rest: Any) -> tuple[Any, Any]:
    arguments, shape = _arguments(s_src, s_dst, *rest)
    weights = s_dst.new_empty(shape, dtype=torch.float32)
    _native.attention_weights_fwd(*arguments, weights)
    return (weights,), ()


def attention_weights_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Any, s_src: Tensor, s_dst: Tensor, *rest: Any
) -> list[Tensor | None]:
    """Autograd sums the gradient of an [edges, 1] term over heads."""
    (grad,), (arguments, shape) = grads, _arguments(s_src, s_dst, *rest)
    found = [grad.new_empty(size) for size in (s_src.shape, s_dst.shape, shape)]
    gradients = [*found, grad.new_empty(shape) if needed[3] else None]
    _native.attention_weights_bwd(*arguments, grad, gradients)
    return [d if wanted else None for d, wanted in zip(gradients, needed, strict=True)]


def _arguments(
    s_src: Tensor,
    s_dst: Tensor,
    edge_score: Tensor | None,
    edge_weight: Tensor | None,
    adjacency: Adjacency,
    scoring: Scoring,
    source_mask: Tensor | None,
) -> tuple[tuple[Any, ...], tuple[int, int]]:
    """What both kernels take first, and the weights' shape."""
    layout, heads = adjacency.layout, s_dst.shape[1]
    layout.check_room(16 + 4 * heads)
    layout = layout.explicit
    salts = None if scoring.seed is None else layout.salts
    order = None if layout.order is None else layout.order.long()
    terms = [x if x is None else floats(x.expand(-1, heads)) for x in (edge_score, edge_weight)]
    nodes = [x if x is None else floats(x) for x in (s_src, s_dst, source_mask)]
    by_edge = [scoring.seed, salts and salts.by_dst, order, *terms]
    return (tensors_of(layout.by_dst), by_edge, nodes, *scoring.numbers), (layout.num_edges, heads)
