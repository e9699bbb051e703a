"""Turns a node type's features into one dense content item of modest width and unit scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.sampling.features import Fetcher

_FITTED_ROWS = 1 << 16
_CHUNK_ELEMENTS = 1 << 24
_HOST = torch.device("cpu")


class FeatureMap(NamedTuple):
    """The affine map `x @ weight + bias`."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, x: Tensor, width: int = 128) -> "FeatureMap":
        """Standardises dense or CSR features, and reduces wider ones to their `width` main directions.

        For word counts that is latent semantic analysis, in the place of the paper's pretrained text vectors.
        """
        rows = torch.randperm(x.shape[0], generator=torch.Generator().manual_seed(0))[:_FITTED_ROWS].sort().values
        sample = Fetcher(_HOST).start(x, rows)()
        if not len(rows):
            return cls(torch.zeros(x.shape[1], 1), torch.zeros(1))
        reduced = x.shape[1] > width
        basis = _main_directions(sample, width) if reduced else torch.eye(x.shape[1])
        deviation, mean = torch.std_mean((sample @ basis).double(), 0, correction=0)
        if not deviation.isfinite().all():
            raise ValueError("features must be finite, but some are NaN or infinite")
        if reduced:  # one scale for all, so that the main directions stay the main ones
            deviation = deviation.square().mean().sqrt()
        scale = torch.where(deviation > 1e-6 * mean.abs(), 1 / deviation, 0.0)
        return cls((basis * scale).float(), (-mean * scale).float())

    def __call__(self, x: Tensor) -> Tensor:
        """float32 [nodes, width] in host memory. A memory-mapped `x` is read a chunk at a time."""
        if x.shape[1] != len(self.weight):
            raise ValueError(f"features must be {len(self.weight)} wide, as in training, got {x.shape[1]}")
        if x.is_sparse_csr:
            return torch.addmm(self.bias, x.cpu().float(), self.weight)
        out, rows = torch.empty(len(x), len(self.bias)), 1 + _CHUNK_ELEMENTS // len(self.weight)
        for chunk, part in zip(x.split(rows), out.split(rows), strict=True):
            torch.addmm(self.bias, chunk.cpu().float(), self.weight, out=part)
        return out


def _main_directions(x: Tensor, count: int) -> Tensor:
    """[width, at most count]: the top right singular vectors."""
    from scipy.sparse import csr_array
    from sklearn.utils.extmath import randomized_svd

    if x.is_sparse_csr:
        matrix = csr_array((x.values().numpy(), x.col_indices().numpy(), x.crow_indices().numpy()), x.shape)
    else:
        matrix = (x - x.mean(0)).numpy()
    return torch.from_numpy(randomized_svd(matrix, count, n_iter=4, random_state=0)[2].T.copy())
