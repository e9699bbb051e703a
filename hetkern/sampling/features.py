"""Fetches the feature rows of a batch from where they lie: the device, host memory or a memory-mapped file."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor

import torch
from torch import Tensor

from hetkern.graph.fields import quiet_sparse
from hetkern.graph.indexing import offsets, spans
from hetkern.graph.memory import host_capacity

Rows = Callable[[], Tensor]


def check_features(name: str, x: Tensor, count: int) -> None:
    """Checks the layout and shape alone, so that a memory map stays unread."""
    if not isinstance(x, Tensor) or x.layout not in (torch.strided, torch.sparse_csr):
        came = x.layout if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a dense or sparse CSR tensor, got {came}")
    if x.dim() != 2 or x.shape[0] != count:
        raise ValueError(f"{name} must have shape [{count}, width], got {list(x.shape)}")


class Fetcher:
    """Brings rows to `device` as float32. Given a `pool`, it reads host memory there while the caller goes on.

    The pool's thread makes no CUDA call, since one would break a CUDA graph that the caller is capturing.
    """

    def __init__(self, device: torch.device, pool: Executor | None = None) -> None:
        self.device, self.pool = device, pool

    def start(self, x: Tensor, ids: Tensor, is_all: bool = False) -> Rows:
        """Starts to fetch `x[ids]`, and returns the call that gives the result. `is_all` promises that this is `x`."""
        if is_all and x.device == self.device:
            return lambda: self._delivered(x)
        ids = ids.to(x.device)
        if not self._worth_reading_ahead(x):
            return lambda: self._delivered(_rows(x, ids))
        pinned = self.device.type == "cuda" and not x.is_sparse_csr
        out = torch.empty(len(ids), x.shape[1], dtype=x.dtype, device="cpu", pin_memory=True) if pinned else None
        if self.pool is None:
            return lambda: self._delivered(_rows(x, ids, out))
        reading = self.pool.submit(torch.inference_mode(torch.is_inference_mode_enabled())(_rows), x, ids, out)
        return lambda: self._delivered(reading.result())

    def _worth_reading_ahead(self, x: Tensor) -> bool:
        if x.requires_grad or not x.is_cpu:  # a learnt table must be read after the step that updates it
            return False
        # Where the CPU also runs the model, a thread gains only by waiting for a disk.
        return self.device.type != "cpu" or (x.values() if x.is_sparse_csr else x).nbytes > _cacheable_bytes()

    def _delivered(self, rows: Tensor) -> Tensor:
        return rows.to(self.device, non_blocking=self.device.type == "cuda").float()


@functools.cache
def _cacheable_bytes() -> int:
    """A mapped file of up to this size can be expected to stay in memory once it is read."""
    return host_capacity() // 4


def _rows(x: Tensor, ids: Tensor, out: Tensor | None = None) -> Tensor:
    if not x.is_sparse_csr:
        return torch.index_select(x, 0, ids, out=out)
    first = x.crow_indices()[ids].long()
    lengths = x.crow_indices()[ids + 1] - first
    at = spans(first, lengths)[0]
    columns, values = x.col_indices().index_select(0, at).long(), x.values().index_select(0, at)
    with quiet_sparse():
        return torch.sparse_csr_tensor(offsets(lengths), columns, values, (len(ids), x.shape[1]))
