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
    from hetkern.prediction import embed as embed
    from hetkern.prediction import explain as explain
    from hetkern.prediction import predict as predict
    from hetkern.pyg import accelerate as accelerate
    from hetkern.training.run import load_run as load_run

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

# PyG is optional, and both it and pandas are slow to import.
_ON_FIRST_USE = {
    "pyg": "pyg",
    "accelerate": "pyg",
    "predict": "prediction",
    "embed": "prediction",
    "explain": "prediction",
    "load_run": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'hetkern' has no attribute {name!r}")
    module = importlib.import_module(f"hetkern.{_ON_FIRST_USE[name]}")
    return module if name == "pyg" else getattr(module, name)
