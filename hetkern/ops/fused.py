"""Autograd for the ops around attention.

Each op X has a differentiable twin `X(*tensors, *settings)` in plain torch, and in Triton and for the CPU

    X_fwd(*tensors, *settings) -> (outputs, kept)
    X_bwd(grads, kept, needed, *tensors, *settings) -> a gradient or None for each of the tensors

The twin runs where no kernel does, gives second derivatives, and is what `torch.compile` traces and fuses.
"""

from typing import Any

import torch
from torch import Tensor

from hetkern.backend import choose, kernels, why_unusable
from hetkern.ops.recompute import recomputed_gradients

WIDEST_TILE = 256  # the widest embeddings that a kernel multiplies on chip


def dense_backend(backend: str | None, like: Tensor, suits: bool = True, has_cpu: bool = False) -> str:
    """A dense op's backend: "triton" where that `suits` the shapes, "cpu" if it `has_cpu`, or "torch"."""
    if torch.compiler.is_compiling():
        return "torch"
    if has_cpu and like.is_cpu and like.dtype != torch.float64 and like.numel() and backend in (None, "cpu"):
        return choose(backend, like.device)
    if backend not in (None, "triton"):
        why_unusable(backend)  # refuses an unknown name
        return "torch"
    name = choose(backend, like.device, like.dtype, ("triton", "torch"))
    return name if suits and like.numel() else "torch"


class Fused(torch.autograd.Function):
    """Runs an op's kernels."""

    @staticmethod
    def forward(
        ctx: Any, op: str, backend: str, settings: tuple[Any, ...], *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        outputs, kept = getattr(kernels(backend, op), f"{op}_fwd")(*tensors, *settings)
        ctx.op, ctx.backend, ctx.settings, ctx.count = op, backend, settings, len(tensors)
        ctx.save_for_backward(*tensors, *kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        tensors, kept = saved[: ctx.count], saved[ctx.count :]
        if torch.is_grad_enabled():
            twin = getattr(kernels("torch", ctx.op), ctx.op)
            return None, None, None, *recomputed_gradients(lambda *x: twin(*x, *ctx.settings), tensors, grads)
        bwd = getattr(kernels(ctx.backend, ctx.op), f"{ctx.op}_bwd")
        return None, None, None, *bwd([grad.contiguous() for grad in grads], kept, needed, *tensors, *ctx.settings)


def run(op: str, backend: str, twin: Any, tensors: tuple[Tensor | None, ...], *settings: Any) -> tuple[Tensor, ...]:
    """The outputs of an op on the backend that `dense_backend` chose."""
    return twin(*tensors, *settings) if backend == "torch" else Fused.apply(op, backend, settings, *tensors)
