"""Concatenation that copies nothing where there is one part."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat` that does not copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def unstacked(x: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """The parts of so many rows each. Several are copies, since autograd lets none of a split be edited in place."""
    return [x] if len(counts) == 1 else [part.clone() for part in x.split_with_sizes(counts)]
