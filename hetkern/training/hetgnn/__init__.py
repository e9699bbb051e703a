"""Trains HetGNN, scores it as its paper does, and applies a finished run to a graph."""

from hetkern.training.hetgnn.inference import embed_nodes
from hetkern.training.hetgnn.stored import Embedded, embed_graph
from hetkern.training.hetgnn.task import HetGNNOptions, HetGNNTask

__all__ = ["Embedded", "HetGNNOptions", "HetGNNTask", "embed_graph", "embed_nodes"]
