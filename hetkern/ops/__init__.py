"""The autograd Functions behind the fused ops."""

from hetkern.ops.attention import Attention
from hetkern.ops.bilstm_mean import BiLstmMean

__all__ = [
    "Attention",
    "BiLstmMean",
]
