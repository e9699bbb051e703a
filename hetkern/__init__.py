"""Fused kernels for training the heterogeneous-graph models HAN and HetGNN."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hetkern import data, dgl, nn, ops, sampling
    from hetkern import pyg as pyg
    from hetkern.backend import backends
    from hetkern.data import load
    from hetkern.graph.adjacency import Adjacency
    from hetkern.graph.hetero import HeteroGraph
    from hetkern.graph.memory import MetapathTooLargeError
    from hetkern.graph.metapath import Metapath
    from hetkern.ops.attention import attention
    from hetkern.ops.bilstm_mean import bilstm_mean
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

# Names are imported on first use: PyG is optional, and the command's help should not wait for torch.
_MODULES = ("data", "dgl", "nn", "ops", "pyg", "sampling")
_HOMES = {
    "Adjacency": "graph.adjacency",
    "HeteroGraph": "graph.hetero",
    "Metapath": "graph.metapath",
    "MetapathTooLargeError": "graph.memory",
    "accelerate": "pyg",
    "attention": "ops.attention",
    "backends": "backend",
    "bilstm_mean": "ops.bilstm_mean",
    "embed": "prediction",
    "explain": "prediction",
    "load": "data",
    "load_run": "training.run",
    "predict": "prediction",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"hetkern.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'hetkern' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"hetkern.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
