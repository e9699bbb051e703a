"""HAN, HetGNN and their layers."""

from hetkern.nn.han import HAN
from hetkern.nn.han_layer import HANLayer
from hetkern.nn.han_options import HANOptions, pyg_form
from hetkern.nn.han_semantic import SemanticAttention
from hetkern.nn.hetgnn import HetGNN
from hetkern.nn.hetgnn_attention import TypeAttention
from hetkern.nn.hetgnn_content import ContentEncoder
from hetkern.nn.hetgnn_loss import skipgram_loss

__all__ = [
    "HAN",
    "ContentEncoder",
    "HANLayer",
    "HANOptions",
    "HetGNN",
    "SemanticAttention",
    "TypeAttention",
    "pyg_form",
    "skipgram_loss",
]
