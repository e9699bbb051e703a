"""Attention weights edge by edge, in differentiable torch ops."""

import torch
from torch import Tensor

from hetkern.graph.repeated_rows import add_rows, take_rows, widest


def edge_softmax(
    edge_index: Tensor, s_src: Tensor, s_dst: Tensor, slope: float, edge_score: Tensor | None = None
) -> Tensor:
    """[edges, heads]: the softmax of LeakyReLU(s_src + s_dst + edge_score) over each destination's edges."""
    dtype, (src, dst) = widest(s_src.device), edge_index
    x = take_rows(s_src.to(dtype), src) + take_rows(s_dst.to(dtype), dst)
    score = torch.nn.functional.leaky_relu(x if edge_score is None else x + edge_score, slope)
    top = score.new_full(s_dst.shape, torch.finfo(dtype).min)
    top = top.scatter_reduce(0, dst[:, None].expand_as(score), score.detach(), "amax")
    p = (score - take_rows(top, dst)).exp()
    total = add_rows(torch.zeros_like(top), dst, p)
    return p / take_rows(torch.where(total == 0, 1.0, total), dst)
