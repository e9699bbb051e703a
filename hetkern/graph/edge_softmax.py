"""Attention weights edge by edge, in differentiable torch ops."""

import torch
from torch import Tensor


def widest(device: torch.device) -> torch.dtype:
    """The dtype for sums of many terms, which torch's scatter ops add one by one."""
    return torch.float32 if device.type == "mps" else torch.float64


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """`total[rows] += values` with repeated rows, by the op that repeats bit for bit on this device."""
    if total.is_cuda:
        return total.index_put_((rows,), values.to(total.dtype), accumulate=True)
    return total.index_add_(0, rows, values.to(total.dtype))


def edge_softmax(
    edge_index: Tensor, s_src: Tensor, s_dst: Tensor, slope: float, edge_score: Tensor | None = None
) -> Tensor:
    """[edges, heads]: the softmax of LeakyReLU(s_src + s_dst + edge_score) over each destination's edges."""
    dtype, (src, dst) = widest(s_src.device), edge_index
    x = s_src.to(dtype)[src] + s_dst.to(dtype)[dst]
    score = torch.nn.functional.leaky_relu(x if edge_score is None else x + edge_score, slope)
    top = score.new_full(s_dst.shape, torch.finfo(dtype).min)
    top = top.scatter_reduce(0, dst[:, None].expand_as(score), score.detach(), "amax")
    p = (score - top[dst]).exp()
    total = add_rows(torch.zeros_like(top), dst, p)
    return p / torch.where(total == 0, 1.0, total)[dst]
