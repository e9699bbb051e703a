"""Which nodes of a graph a run has met."""

import numpy as np
import torch
from torch import Tensor

from hetkern.graph.hetero import HeteroGraph


def known_rows(trained: HeteroGraph, graph: HeteroGraph, kind: str) -> Tensor:
    """For each node of a type in `graph`, its row in the training graph, or -1. Nodes without ids go by number."""
    count, before = graph.num_nodes[kind], trained.num_nodes[kind]
    if reason := why_unmatched(trained, graph, kind):
        raise ValueError(reason)
    if kind in graph.ids and count and not np.array_equal(graph.ids[kind][:before], trained.ids[kind]):
        row_of = dict(zip(trained.ids[kind], range(before), strict=True))
        return torch.from_numpy(np.fromiter((row_of.get(name, -1) for name in graph.ids[kind]), np.int64, count))
    rows = torch.arange(count)
    return rows.masked_fill_(rows >= before, -1)


def why_unmatched(trained: HeteroGraph, graph: HeteroGraph, kind: str) -> str | None:
    """Why nothing says which of a type's nodes are those of training; None where something does."""
    count, before = graph.num_nodes[kind], trained.num_nodes[kind]
    if count and (kind in trained.ids) != (kind in graph.ids):
        return f"nodes of type {kind!r} have ids in only one of this graph and the training graph"
    if kind not in graph.ids and 0 < count < before:
        return f"nodes of type {kind!r} have no ids, so all {before:,} of training must keep their numbers"
    return None
