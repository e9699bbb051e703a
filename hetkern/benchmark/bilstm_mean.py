"""The Bi-LSTM mean as a call to time, beside `nn.LSTM` on gathered rows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hetkern.benchmark.timing import Call
from hetkern.ops.bilstm_mean import bilstm_mean


def bilstm_calls(x: Tensor, table: Tensor | None, hidden: int = 64, train: bool = True) -> dict[str, Call]:
    """Forward plus backward, or forward alone. The peer treats padding as a neighbour, which is faster than packing."""
    lstm = nn.LSTM(x.shape[-1], hidden, batch_first=True, bidirectional=True, device=x.device, dtype=x.dtype)
    leaves = [x.requires_grad_(), *lstm.parameters()]
    grad = x.new_empty(len(x if table is None else table), 2 * hidden).normal_()

    def step(forward: Callable[[], Tensor]) -> Call:
        return (lambda: torch.autograd.grad(forward(), leaves, grad)) if train else torch.no_grad()(forward)

    return {
        "hetkern": step(lambda: bilstm_mean(lstm, x, table)),
        "nn.LSTM": step(lambda: lstm(x if table is None else x[table])[0].mean(1)),
    }
