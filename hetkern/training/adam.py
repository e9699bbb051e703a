"""Torch's fused Adam kernel, on state that exists from the start."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class Adam:
    """The update of `torch.optim.Adam(fused=True)`, with coupled weight decay.

    That class imports torch's compiler, which takes longer than a whole run on a small graph. Here the state is
    also plain tensors that never move, so that a checkpoint is copied into them and a CUDA graph can hold them.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        self.parameters = [p for p in parameters if p.requires_grad]
        self.lr, self.weight_decay = lr, weight_decay
        self._state = {
            "mean": [torch.zeros_like(p) for p in self.parameters],
            "square": [torch.zeros_like(p) for p in self.parameters],
            "steps": [p.new_zeros((), dtype=torch.float32) for p in self.parameters],
        }

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        used = {i: p.grad for i, p in enumerate(self.parameters) if p.grad is not None}
        parameters, mean, square, steps = ([x[i] for i in used] for x in (self.parameters, *self._state.values()))
        adam(
            parameters,
            list(used.values()),
            mean,
            square,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.lr,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def tensors(self) -> dict[str, Tensor]:
        """The live state, by name."""
        return {f"{name}.{i}": x for name, state in self._state.items() for i, x in enumerate(state)}
