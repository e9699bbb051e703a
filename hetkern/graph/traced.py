"""An adjacency that a compiled program makes as it runs."""

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency


class TracedAdjacency(Adjacency):
    """Stands for an adjacency while torch.compile traces, when only its handle and some of its counts exist."""

    def __init__(
        self, handle: Tensor, device: torch.device, size: tuple[int, int] = (-1, -1), num_edges: int = -1
    ) -> None:
        self.handle, self.device, self.num_edges = handle, device, num_edges
        self.num_src, self.num_dst = size
