"""Taking and adding to rows that may repeat, by the ops whose sums repeat bit for bit on each device."""

import torch
from torch import Tensor


def widest(device: torch.device) -> torch.dtype:
    """The dtype for sums of many terms, which torch's scatter ops add one by one."""
    return torch.float32 if device.type == "mps" else torch.float64


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`. The gradient of indexing uses atomics on the CPU, and that of `index_select` does on a GPU."""
    return x[rows] if x.is_cuda else x.index_select(0, rows.flatten().long()).unflatten(0, rows.shape)


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """`total[rows] += values`, once for each time that a row is named."""
    if total.is_cuda:
        return total.index_put_((rows,), values.to(total.dtype), accumulate=True)
    return total.index_add_(0, rows, values.to(total.dtype))
