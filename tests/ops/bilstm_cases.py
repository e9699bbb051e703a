"""Inputs for `bilstm_mean`, and its reference: `nn.LSTM` in float64, one row at a time."""

import copy

import torch
from torch import nn

import hetkern
from tests.support import assert_near

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def make_lstm(width, hidden, device="cpu", dtype=torch.float32, **options):
    return nn.LSTM(width, hidden, bidirectional=True, batch_first=True, device=device, dtype=dtype, **options)


def ragged_table(rows, slots, nodes, device="cpu"):
    """Rows of every length from 0 to `slots`, starting with a full one."""
    lengths = slots - torch.arange(rows)[:, None] * 3 % (slots + 1)
    return torch.randint(nodes, (rows, slots)).masked_fill(torch.arange(slots) >= lengths, -1).to(device)


def make_case(device, dtype=torch.float32, *, rows=9, slots=4, nodes=7, width=12, hidden=8, **options):
    x = torch.randn(nodes, width).to(device, dtype).requires_grad_()
    return make_lstm(width, hidden, device, dtype, **options), x, ragged_table(rows, slots, nodes, device)


def reference(lstm, x, neighbours):
    sequences = x if neighbours is None else [x[row[row >= 0]] for row in neighbours]
    zeros = x.new_zeros(2 * lstm.hidden_size)
    return torch.stack([lstm(steps)[0].mean(0) if len(steps) else zeros for steps in sequences])


def results(op, lstm, x, neighbours, grad):
    """The output and every gradient, by name."""
    out = op(lstm, x, neighbours)
    leaves = {name: t for name, t in [("x", x), *lstm.named_parameters()] if t.requires_grad}
    return {"out": out} | dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad.to(out)), strict=True))


def in_float64(lstm, x, neighbours):
    x = x.detach().cpu().double().requires_grad_(x.requires_grad)
    return copy.deepcopy(lstm).cpu().double(), x, None if neighbours is None else neighbours.cpu()


def on(backend, **options):
    return lambda *arguments: hetkern.bilstm_mean(*arguments, backend, **options)


def assert_matches_reference(op, lstm, x, neighbours, tolerance=None, grad_scale=1.0):
    grad = (grad_scale * torch.randn(len(x if neighbours is None else neighbours), 2 * lstm.hidden_size)).to(x.dtype)
    got, want = results(op, lstm, x, neighbours, grad), results(reference, *in_float64(lstm, x, neighbours), grad)
    for name in want:
        assert_near(got[name], want[name], tolerance or TOLERANCE[x.dtype], name=name)
    return got
