"""HAN, HetGNN and their layers."""

from hetkern.nn.hetgnn import HetGNN
from hetkern.nn.hetgnn_attention import TypeAttention
from hetkern.nn.hetgnn_content import ContentEncoder

__all__ = [
    "ContentEncoder",
    "HetGNN",
    "TypeAttention",
]
