"""Which nodes of a graph a run has met."""

from collections.abc import Collection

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
        rows = _places(graph.ids[kind], trained.ids[kind])
        if (rows >= 0).sum() < min(count, before):
            # With `ignore_case`, a node is spelt as in its first row. Case matters where it tells two ids apart.
            lower = [[name.lower() for name in own.ids[kind]] for own in (graph, trained)]
            if all(len(set(names)) == len(names) for names in lower):
                return _places(*lower)
        return rows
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


def _places(names: Collection[str], among: Collection[str]) -> Tensor:
    place = dict(zip(among, range(len(among)), strict=True))
    return torch.from_numpy(np.fromiter((place.get(name, -1) for name in names), np.int64, len(names)))
