"""What the backends of `bilstm_mean` take: a Bi-LSTM's parameters as one tensor, and the rows to run it on."""

import torch
from torch import Tensor, nn


def pack_weights(lstm: nn.LSTM) -> Tensor:
    """[2, 4 hidden (input + hidden + 2)]: W_ih, W_hh, b_ih and b_hh of each direction, in that order."""
    parts = []
    for side in "l0", "l0_reverse":
        parts += [getattr(lstm, f"weight_{name}_{side}").reshape(-1) for name in ("ih", "hh")]
        if lstm.bias:
            parts += [getattr(lstm, f"bias_{name}_{side}") for name in ("ih", "hh")]
        else:
            parts.append(parts[0].new_zeros(8 * lstm.hidden_size))
    return torch.cat(parts).view(2, -1)


def unpack_weights(weights: Tensor, hidden: int) -> list[Tensor]:
    """Views of W_ih, W_hh, b_ih and b_hh, for one direction or for both."""
    gates = 4 * hidden
    width = weights.shape[-1] // gates - hidden - 2
    w_ih, w_hh, *biases = weights.split([gates * width, gates * hidden, gates, gates], -1)
    return [w_ih.unflatten(-1, (gates, width)), w_hh.unflatten(-1, (gates, hidden)), *biases]


def rows_and_slots(x: Tensor, neighbours: Tensor | None) -> tuple[int, int]:
    shape = x.shape if neighbours is None else neighbours.shape
    return shape[0], shape[1]
