"""HAN's projection of one node type."""

import math

import torch
from torch import Tensor, nn

from hetkern.graph.sparse_features import Features
from hetkern.ops.project import project


class Projection(nn.Module):
    """h[p] = dropout(x) @ weight[p] + bias[p], for each of the meta-paths that touch a node type.

    Args:
        features, width: the widths before and after.
        paths: the number of meta-paths.
        shared: one weight and bias for all paths. Each still has its own dropout mask.
        bias: whether to add a bias.
        dropout: on x, in training.
    """

    def __init__(self, features: int, width: int, paths: int, shared: bool, bias: bool, dropout: float) -> None:
        super().__init__()
        self.paths, self.dropout = paths, dropout
        self.weight = nn.Parameter(torch.empty(1 if shared else paths, features, width))
        self.bias = nn.Parameter(torch.empty(len(self.weight), width)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=2 / math.sqrt(sum(self.weight.shape[1:])))  # Xavier's, with ReLU's gain
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Features, backend: str | None = None) -> Tensor:
        """[paths, nodes, width] from [nodes, features], or [1, nodes, width] where all paths get the same."""
        weight, bias, dropout = self.weight, self.bias, self.dropout if self.training else 0.0
        if dropout and weight.shape[0] < self.paths:
            weight = weight.expand(self.paths, -1, -1)  # type: ignore[assignment]
            bias = None if bias is None else bias.expand(self.paths, -1)  # type: ignore[assignment]
        return project(x, weight, bias, dropout, backend)

    def extra_repr(self) -> str:
        copies, features, width = self.weight.shape
        return f"{features} -> {copies} x {width}, dropout={self.dropout}"
