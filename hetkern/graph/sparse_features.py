"""Sparse node features, kept in the form that the projection kernels read."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.backend import exact_device, why_unusable
from hetkern.graph.fields import quiet_sparse
from hetkern.graph.indexing import group_by, offsets, owners, spans

# Below this share of non-zeros, gathering rows of the weights beats a matrix product on CPUs and GPUs alike.
_WORTH_SPARSE = 0.06
_NARROWEST_SPARSE = 256
_SAMPLED_NODES = 16
_SHORTEST_PIECE = 128


class Bags(NamedTuple):
    """A CSR matrix: bag b holds the entries indptr[b]:indptr[b + 1]."""

    indptr: Tensor  # int64 [bags + 1]
    indices: Tensor  # int32 [entries]
    values: Tensor  # [entries]
    bag: Tensor  # int32 [entries]


class SparseFeatures:
    """A copy of a constant [nodes, features] matrix, without its zeros.

    It is checked once and keeps its transpose after the first backward pass, so reuse it from step to step.

    Args:
        x: dense, or in any of torch's sparse layouts.
    """

    def __init__(self, x: Tensor) -> None:
        if x.dim() != 2 or not x.is_floating_point():
            raise ValueError(f"features must be a matrix of floats, got {x.dtype} of shape {list(x.shape)}")
        x = x.detach()
        if x.layout == torch.sparse_csr:
            indptr, columns, values = x.crow_indices().long(), x.col_indices(), x.values()
        else:
            x = x.to_sparse_coo().coalesce()
            (rows, columns), values = x.indices().contiguous(), x.values()
            indptr = torch.searchsorted(rows, torch.arange(x.shape[0] + 1, device=x.device))
        _check(indptr, columns, values, x.shape)
        self.shape, self.dtype, self.device = x.shape, x.dtype, x.device
        columns = columns.to(torch.int32, copy=True)
        self.by_node = Bags(indptr.clone(), columns, values.clone(), owners(indptr, len(columns)))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, nodes: slice) -> "SparseFeatures":
        """The features of a run of nodes."""
        first, last, step = nodes.indices(len(self))
        if step != 1:
            raise ValueError(f"sparse features take slices with a step of 1, got {step}")
        indptr = self.by_node.indptr[first : max(first, last) + 1]
        entries = slice(*indptr[[0, -1]].tolist())
        parts = indptr - indptr[0], self.by_node.indices[entries].long(), self.by_node.values[entries]
        with quiet_sparse():
            return SparseFeatures(torch.sparse_csr_tensor(*parts, (len(indptr) - 1, self.shape[1])))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "SparseFeatures":
        """These features on a device; themselves if they are there already. The copy always blocks."""
        device = exact_device(device)
        return self if device == self.device else _of_bags(Bags(*(x.to(device) for x in self.by_node)), self.shape)

    @cached_property
    def by_feature(self) -> Bags:
        """The transpose."""
        _, columns, values, rows = self.by_node
        indptr, order = group_by(columns, self.shape[1])
        return Bags(indptr, *(part.index_select(0, order) for part in (rows, values, columns)))

    @cached_property
    def feature_cuts(self) -> tuple[Tensor, Tensor] | None:
        """Cuts common features into pieces, so that none holds up a GPU. None if all are rare.

        Returns the pointers of the pieces into `by_feature`'s entries, and of the features into the pieces.
        """
        indptr = self.by_feature.indptr
        lengths = indptr.diff()
        size = lengths.float().sqrt().long().clamp_(min=_SHORTEST_PIECE)
        pieces = (lengths + size - 1) // size
        if not (pieces > 1).any():
            return None
        nth, feature = spans(torch.zeros_like(pieces), pieces)
        return torch.cat([indptr[feature] + nth * size[feature], indptr[-1:]]), offsets(pieces)


Features = Tensor | SparseFeatures


def as_features(x: Features) -> Features:
    """Features in any layout as a dense tensor or `SparseFeatures`. Those that need a gradient become dense."""
    if isinstance(x, Tensor) and x.layout != torch.strided:
        return x.to_dense() if x.requires_grad else SparseFeatures(x)
    return x


def compact(x: Tensor) -> Features:
    """Constant features in their fastest form: sparse if they are, or if they are wide and nearly all zero."""
    if x.layout != torch.strided:
        return as_features(x)
    # A few nodes tell most dense features apart, without a read of them all.
    if x.requires_grad or x.shape[-1] < _NARROWEST_SPARSE or _is_dense(x[:: len(x) // _SAMPLED_NODES + 1]):
        return x
    if can_scan(x):
        return _scanned(x)
    return x if _is_dense(x) else SparseFeatures(x)


def can_scan(x: Tensor) -> bool:
    """Whether `compact` takes about as long as one read of x."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.dim() == 2
    return is_plain and x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() and why_unusable("cpu") is None


def _is_dense(x: Tensor) -> bool:
    return int(x.count_nonzero()) > _WORTH_SPARSE * x.numel()


def _scanned(x: Tensor) -> Features:
    marks = x.new_empty(len(x), -(-x.shape[1] // 32), dtype=torch.int32)
    indptr = x.new_zeros(len(x) + 1, dtype=torch.int64)
    torch.ops.hetkern_cpu.mark_nonzeros(x, marks, indptr[1:])
    entries = int(indptr.cumsum_(0)[-1])
    if entries > _WORTH_SPARSE * x.numel():
        return x
    bags = Bags(indptr, marks.new_empty(entries), x.new_empty(entries), marks.new_empty(entries))
    torch.ops.hetkern_cpu.list_nonzeros(x, marks, *bags)
    return _of_bags(bags, x.shape)


def _of_bags(by_node: Bags, shape: torch.Size) -> SparseFeatures:
    """From entries that need no check."""
    features = SparseFeatures.__new__(SparseFeatures)
    features.shape, features.dtype, features.device = shape, by_node.values.dtype, by_node.values.device
    features.by_node = by_node
    return features


def _check(indptr: Tensor, columns: Tensor, values: Tensor, shape: torch.Size) -> None:
    """Torch does not check a sparse tensor by default. This waits for the device once."""
    if indptr.shape != (shape[0] + 1,) or columns.dim() != 1 or values.shape != columns.shape:
        raise ValueError("sparse features need a pointer for each row and one number for each entry")
    misplaced = (indptr[0] != 0) | (indptr[-1] != len(columns)) | (indptr.diff() < 0).any()
    bad_rows, bad_columns = torch.stack([misplaced, ((columns < 0) | (columns >= shape[1])).any()]).tolist()
    if bad_rows:
        raise ValueError(f"the entries of sparse features must lie in order within their {shape[0]} rows")
    if bad_columns:
        raise IndexError(f"a column of the sparse features is out of range for {shape[1]} features")
