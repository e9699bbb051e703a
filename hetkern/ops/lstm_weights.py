"""What the backends of `bilstm_mean` take: a Bi-LSTM's parameters as one tensor, and the rows to run it on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_KINDS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_NAMES = tuple(f"{kind}_{side}" for side in ("l0", "l0_reverse") for kind in _KINDS)


def parameters_of(lstm: nn.LSTM) -> list[Tensor]:
    """W_ih, W_hh, b_ih and b_hh of each direction, with zeros for biases that it lacks."""
    zeros = None if lstm.bias else next(lstm.parameters()).new_zeros(4 * lstm.hidden_size)
    return [zeros if zeros is not None and name.startswith("bias") else getattr(lstm, name) for name in _NAMES]


def pack_weights(parameters: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """[2, 4 hidden (input + hidden + 2)]: a row for each direction."""
    return torch.ops.aten.flatten_dense_tensors.default(parameters).view(2, -1).to(dtype)


def unpack_weights(weights: Tensor, hidden: int) -> list[Tensor]:
    """Views of W_ih, W_hh, b_ih and b_hh, for one direction or for both."""
    gates = 4 * hidden
    width = weights.shape[-1] // gates - hidden - 2
    w_ih, w_hh, *biases = weights.split([gates * width, gates * hidden, gates, gates], -1)
    return [w_ih.unflatten(-1, (gates, width)), w_hh.unflatten(-1, (gates, hidden)), *biases]


def rows_and_slots(x: Tensor, neighbours: Tensor | None) -> tuple[int, int]:
    shape = x.shape if neighbours is None else neighbours.shape
    return shape[0], shape[1]
