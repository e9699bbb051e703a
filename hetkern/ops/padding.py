"""Gives the native kernels the whole, aligned vectors that they load."""

import torch
from torch import Tensor

LINE_FLOATS = 16  # `kLineFloats` of csrc/cpu/matrix.h


def floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def padded(x: Tensor, multiple: int) -> Tensor:
    """The contiguous x, aligned to 16 bytes, with its last dimension filled up to a multiple with zeros."""
    if missing := -x.shape[-1] % multiple:
        return torch.nn.functional.pad(x, (0, missing))
    return x.clone() if x.data_ptr() % 16 else x


def trimmed(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else x[..., :size].clone(memory_format=torch.contiguous_format)
