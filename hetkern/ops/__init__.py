"""The autograd Functions behind the fused ops."""

from hetkern.ops.attention import Attention

__all__ = [
    "Attention",
]
