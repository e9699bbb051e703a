"""Argument checks that the ops share. Each error names the argument, what came and what was expected."""

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
FLOATS = (torch.float32, *HALF, torch.float64)


def check_tensor(
    name: str,
    value: Tensor,
    shape: tuple[int | str, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
) -> None:
    """Requires a dense tensor of this shape, in which a string names a dimension of any size."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        came = value.layout if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a dense tensor, got {came}")
    actual = value.shape
    if actual != shape and (
        len(actual) != len(shape)
        or any(not isinstance(want, str) and got != want for got, want in zip(actual, shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(actual)}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.device != device:
        raise ValueError(f"{name} must be on device {device}, like the other arguments, got {value.device}")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def is_plain(module: torch.nn.Module, *kinds: type) -> bool:
    """Whether a module is just what its class says, so that its work can be done without calling it."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return type(module) in kinds and not any(hooks) and "forward" not in module.__dict__


def is_bare_linear(module: torch.nn.Module) -> bool:
    """Whether its weight and bias say all that calling it would do."""
    return is_plain(module, torch.nn.Linear) and module.bias is not None
