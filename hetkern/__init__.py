"""Fused kernels for training the heterogeneous-graph models HAN and HetGNN."""

from hetkern import data, nn, ops, sampling
from hetkern.backend import backends
from hetkern.data import load
from hetkern.graph.adjacency import Adjacency
from hetkern.graph.hetero import HeteroGraph
from hetkern.ops.attention import attention
from hetkern.ops.bilstm_mean import bilstm_mean

__all__ = [
    "Adjacency",
    "HeteroGraph",
    "attention",
    "backends",
    "bilstm_mean",
    "data",
    "load",
    "nn",
    "ops",
    "sampling",
]
