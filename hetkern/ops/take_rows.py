"""Indexing whose gradient repeats bit for bit."""

from torch import Tensor
from torch.nn.functional import embedding


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]` of a matrix. Its own gradient uses atomics on the CPU, and `embedding`'s may on a GPU."""
    return x[rows] if x.is_cuda else embedding(rows, x)
