"""Gradients from an op's twin in plain torch, which can be differentiated again where a kernel's cannot."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def recomputed_gradients(
    twin: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor]
) -> list[Any]:
    """For a backward pass: the gradient of each input that requires one, given those of `twin(*inputs)`."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradients apart where one input is computed from another, or is given twice.
        views = [x.view_as(x) if x is not None and x.requires_grad else None for x in inputs]
        outputs = twin(*(x if view is None else view for x, view in zip(inputs, views, strict=True)))
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    leaves, (outputs, grads) = [view for view in views if view is not None], zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, leaves, grads, create_graph=again, allow_unused=True))
    return [None if view is None else next(found) for view in views]
