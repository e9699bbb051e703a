"""Torch's fused Adam kernel, on state that exists from the start."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from hetkern.backend import Replaying

# On a GPU the kernel gives a block of threads this many numbers, and takes 36 tensors a launch.
_BLOCK = 65536
_PIECES = 20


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
        alike = defaultdict(list)  # on a GPU, one call takes only tensors of one device and dtype
        for parameter, *state in zip(self.parameters, *self._state.values(), strict=True):
            if parameter.grad is not None:
                alike[parameter.device, parameter.dtype].append((parameter, parameter.grad, *state))
        for group in alike.values():
            *columns, steps = map(list, zip(*group, strict=True))
            self._update(columns, steps)

    def tensors(self) -> dict[str, Tensor]:
        """The live state, by name."""
        return {f"{name}.{i}": x for name, state in self._state.items() for i, x in enumerate(state)}

    def _update(self, columns: list[list[Tensor]], steps: list[Tensor]) -> None:
        """`columns` are the parameters, their gradients and the two moments."""
        torch._foreach_add_(steps, 1)
        if Replaying.depth and steps[0].is_cuda:
            columns, steps = _in_pieces(columns, steps)
        torch._fused_adam_(
            *columns,  # type: ignore[call-overload]
            [],
            steps,
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


def _in_pieces(columns: list[list[Tensor]], steps: list[Tensor]) -> tuple[list[list[Tensor]], list[Tensor]]:
    """Cuts a small model's tensors into views, so that more blocks share the work."""
    size = 2048 * (1 + sum(p.numel() for p in columns[0]) // (2048 * _PIECES))
    if size >= _BLOCK or not all(p.is_contiguous() for p in columns[0]):
        return columns, steps
    cut = [[x.view(-1).split(size) for x in column] for column in columns]
    steps = [step for step, pieces in zip(steps, cut[0], strict=True) for _ in pieces]
    return [[piece for pieces in column for piece in pieces] for column in cut], steps
