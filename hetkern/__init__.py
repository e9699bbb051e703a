"""Fused kernels for training the heterogeneous-graph models HAN and HetGNN."""

from hetkern import nn, ops
from hetkern.backend import backends
from hetkern.graph.adjacency import Adjacency
from hetkern.graph.hetero import HeteroGraph
from hetkern.ops.attention import attention

__all__ = [
    "Adjacency",
    "HeteroGraph",
    "attention",
    "backends",
    "nn",
    "ops",
]
