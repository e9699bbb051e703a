"""A quick check of one backend's outputs and gradients against float64."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hetkern.backend import device_for
from hetkern.graph.adjacency import Adjacency
from hetkern.ops.attention import attention
from hetkern.ops.bilstm_mean import bilstm_mean
from hetkern.ops.plain.attention_weights import attention_by_edge
from hetkern.ops.scoring import Scoring


def check_attention(backend: str) -> float:
    """The worst relative error, on a graph with empty rows, parallel edges and a row long enough to be cut."""
    device = device_for(backend)
    edge_index = torch.stack([torch.randint(50, (700,)), (torch.rand(700) ** 16 * 20).long()])
    adjacency = Adjacency.from_edge_index(edge_index, (50, 24))
    inputs = [torch.randn(50, 8, 8), torch.randn(50, 8), torch.randn(24, 8)]
    scoring = Scoring(0.2, 0.0, None, None, None)
    return _worst_error(
        _with_gradients(
            lambda h, s, t: attention(adjacency.to(device), h, s, t, backend=backend), [x.to(device) for x in inputs]
        ),
        _with_gradients(
            lambda h, s, t: attention_by_edge(adjacency.layout, h, s, t, scoring), [x.double() for x in inputs]
        ),
    )


def check_bilstm_mean(backend: str) -> float:
    device = device_for(backend)
    lstm = torch.nn.LSTM(32, 16, batch_first=True, bidirectional=True)
    exact, x, table = copy.deepcopy(lstm).double(), torch.randn(9, 32), torch.randint(9, (12, 3))
    return _worst_error(
        _with_gradients(lambda x: bilstm_mean(lstm.to(device), x, table.to(device), backend), [x.to(device)]),
        _with_gradients(lambda x: exact(x[table])[0].mean(1), [x.double()]),
    )


# Each check and the error that it may have. On a GPU, torch runs LSTMs in TF32 by default.
CHECKS = {"attention": (check_attention, 1e-5), "bilstm_mean": (check_bilstm_mean, 5e-3)}


def _with_gradients(op: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = op(*leaves)
    return [out, *torch.autograd.grad(out.square().sum(), leaves)]


def _worst_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    errors = [(a.detach().cpu() - b.detach()).norm() / b.detach().norm() for a, b in zip(got, want, strict=True)]
    return float(torch.stack(errors).max())
