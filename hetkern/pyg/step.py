"""Runs a chain of kernels as one node of autograd. On a small graph, a node for each costs more than the kernels."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from hetkern.ops.recompute import recomputed_gradients

Tensors = Sequence[Any]  # each a tensor or None
Kept = Sequence[Tensors]

# Inside a step autograd has nothing to track, and each torch call is faster without it.
_untracked = torch._C._AutoDispatchBelowADInplaceOrView


class Step(Protocol):
    """A function of some tensors and of dropout's seed, which is None without dropout."""

    def forward(self, seed: Tensor | None, inputs: Tensors, train: bool) -> tuple[Tensors, Kept]:
        """The results, and what `backward` needs besides the inputs."""

    def backward(self, seed: Tensor | None, inputs: Tensors, kept: Kept, grads: Tensors) -> Tensors:
        """The inputs' gradients. `grads` has None for each result that the loss ignores, and at least one tensor."""

    def twin(self, seed: Tensor | None, reached: Sequence[bool], *inputs: Tensor) -> Tensors:
        """The results that the loss reaches, in plain torch."""


def run_step(step: Step, seed: Tensor | None, inputs: Tensors) -> Tensors:
    return _Run.apply(step, seed, *inputs) if torch.is_grad_enabled() else step.forward(seed, inputs, False)[0]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, seed: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _untracked():
            results, kept = step.forward(seed, inputs, any(ctx.needs_input_grad))
        ctx.step, ctx.lengths = step, [len(inputs), *map(len, kept)]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(seed, *inputs, *[x for part in kept for x in part])
        return tuple(results)

    @staticmethod
    @torch.compiler.disable  # compiled autograd would trace into the kernels' launches, and into a capture
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        saved = iter(ctx.saved_tensors)
        seed, inputs, *kept = next(saved), *[tuple(islice(saved, length)) for length in ctx.lengths]
        if torch.is_grad_enabled():
            twin = partial(ctx.step.twin, seed, [grad is not None for grad in grads])
            return None, None, *recomputed_gradients(twin, inputs, given)
        with _untracked():
            return None, None, *ctx.step.backward(seed, inputs, kept, grads)
