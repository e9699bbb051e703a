"""Fused kernels for training the heterogeneous-graph models HAN and HetGNN."""

import importlib
from typing import TYPE_CHECKING, Any

from hetkern import data, dgl, nn, ops, sampling
from hetkern.backend import backends
from hetkern.data import load
from hetkern.graph.adjacency import Adjacency
from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.memory import MetapathTooLargeError
from hetkern.graph.metapath import Metapath
from hetkern.ops.attention import attention
from hetkern.ops.bilstm_mean import bilstm_mean

if TYPE_CHECKING:
    from hetkern import pyg as pyg
    from hetkern.pyg import accelerate as accelerate

__all__ = [
    "Adjacency",
    "HeteroGraph",
    "Metapath",
    "MetapathTooLargeError",
    "attention",
    "backends",
    "bilstm_mean",
    "data",
    "dgl",
    "load",
    "nn",
    "ops",
    "sampling",
]


def __getattr__(name: str) -> Any:
    """`pyg` and `accelerate` load on first use, since PyG is optional and slow to import."""
    if name not in ("pyg", "accelerate"):
        raise AttributeError(f"module 'hetkern' has no attribute {name!r}")
    module = importlib.import_module("hetkern.pyg")
    return module if name == "pyg" else module.accelerate
