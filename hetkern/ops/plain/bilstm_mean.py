"""`bilstm_mean` on torch's LSTM, which is cuDNN's on a GPU. Autograd gives the backward pass."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from hetkern.ops.lstm_weights import unpack_weights
from hetkern.ops.neighbour_table import row_lengths


def bilstm_mean_plain(x: Tensor, neighbours: Tensor | None, weights: Tensor, hidden: int) -> Tensor:
    rows, slots = (x if neighbours is None else neighbours).shape[:2]
    if x.numel() == 0 or rows * slots == 0:
        zeros = x.new_zeros(rows, 2 * hidden) + (x.flatten()[:0].sum() + weights[:, :0].sum()).to(x.dtype)
        return zeros if neighbours is None else zeros.masked_fill((neighbours != -1).any(1, keepdim=True), torch.nan)
    with torch.autocast(x.device.type, enabled=False):
        if neighbours is None:
            return _lstm(x.transpose(0, 1), weights.flatten(), hidden, sides=2).mean(0)
        return _ragged_mean(x, neighbours, weights, hidden)


def _ragged_mean(x: Tensor, neighbours: Tensor, weights: Tensor, hidden: int) -> Tensor:
    """Runs each direction alone with its padding last, so that no length has to reach the host."""
    lengths, sound = row_lengths(neighbours, x.shape[0])
    table, step = neighbours.T.clamp(0, x.shape[0] - 1), torch.arange(neighbours.shape[1], device=x.device)[:, None]
    absent = (step >= lengths)[..., None]
    halves = []
    for side, ordered in enumerate([table, table.gather(0, (lengths - 1 - step).clamp(min=0))]):
        outputs = _lstm(embedding(ordered, x).masked_fill_(absent, 0), weights[side], hidden, sides=1)
        halves.append(outputs.masked_fill(absent, 0).sum(0))
    return (torch.cat(halves, 1) / lengths.clamp(min=1)[:, None]).masked_fill(~sound[:, None], torch.nan)


def _lstm(steps: Tensor, weights: Tensor, hidden: int, sides: int) -> Tensor:
    """The outputs for time-major inputs."""
    # cuDNN warns, and copies, unless the weights fill one buffer of their own: all matrices, then all biases.
    parts = [part for side in weights.view(sides, -1) for part in unpack_weights(side, hidden)]
    order = sorted(range(len(parts)), key=lambda n: n % 4 >= 2)
    views = torch.cat([parts[n].flatten() for n in order]).split([parts[n].numel() for n in order])
    parameters = [views[order.index(n)].view_as(part) for n, part in enumerate(parts)]
    zero = steps.new_zeros(sides, steps.shape[1], hidden)
    train = torch.is_grad_enabled()
    return torch.lstm(steps, (zero, zero), parameters, True, 1, 0.0, train, sides == 2, False)[0]
