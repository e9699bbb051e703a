"""The mean of a Bi-LSTM's outputs over each row's neighbours."""

import torch
from torch import Tensor, nn

from hetkern.ops.checks import check_tensor


def bilstm_mean(
    lstm: nn.LSTM, x: Tensor, neighbours: Tensor | None = None, backend: str | None = None, *, check: bool = True
) -> Tensor:
    """`lstm(x[neighbours])[0].mean(1)`, where trailing -1s pad a row and an empty row gives zeros."""
    if neighbours is None:
        check_tensor("x", x, ("rows", "slots", lstm.input_size), lstm.weight_hh_l0.device)
        neighbours = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
        x = x.flatten(0, 1)
    check_tensor("x", x, ("nodes", lstm.input_size), lstm.weight_hh_l0.device)
    check_tensor("neighbours", neighbours, ("rows", "slots"), x.device, (torch.int32, torch.int64))
    present = neighbours >= 0
    if check and ((neighbours < -1) | (neighbours >= len(x))).any():
        raise IndexError(f"neighbours must be -1 or below {len(x)}")
    if check and (present[:, 1:] > present[:, :-1]).any():
        raise ValueError("-1 may only pad the end of a row of neighbours")
    lengths = present.sum(1, keepdim=True)
    rows = torch.cat([x, x.new_zeros(1, x.shape[1])])[neighbours]
    halves = []
    for side, weights in enumerate(lstm.all_weights):
        h = c = total = x.new_zeros(len(neighbours), lstm.hidden_size)
        for slot in range(neighbours.shape[1])[:: 1 - 2 * side]:
            h, c = (state * present[:, slot, None] for state in torch.lstm_cell(rows[:, slot], (h, c), *weights))
            total = total + h
        halves.append(total)
    return torch.cat(halves, 1) / lengths.clamp(min=1)
