"""Learned inputs for a node type that has no features."""

import torch
from torch import Tensor, nn

from hetkern.graph.indexing import check_integers


class NodeVectors(nn.Module):
    """One learned vector for each node.

    Args:
        nodes: the number of nodes.
        width: of a vector.
    """

    def __init__(self, nodes: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(nodes, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)

    def forward(self, ids: Tensor | None = None) -> Tensor:
        """The vectors of these nodes, or of all. The id -1 is a node unseen in training, whose vector is 0."""
        if ids is None:
            return self.weight
        ids, count = check_integers("ids", ids, dims=1), self.weight.shape[0]
        known = (ids >= 0) & (ids < count)
        wrong = ~known & (ids != -1)
        if not ids.is_cuda and not torch.compiler.is_compiling() and wrong.any():
            raise IndexError(f"a node id is out of range: got {ids[wrong][0]} for {count} nodes")
        # Checking on a GPU would wait for it, so there a wrong id gives NaN.
        vectors = nn.functional.embedding(ids * known, self.weight) * known[:, None]
        return vectors.masked_fill(wrong[:, None], torch.nan)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}"
