"""Builds the graph of a meta-path from the relations along it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.csr import Csr, hop_csr
from hetkern.graph.indexing import check_ids, check_integers
from hetkern.graph.layout import Layout
from hetkern.graph.path import PathSpec, resolve

if TYPE_CHECKING:
    from hetkern.graph.hetero import HeteroGraph

Ids = Tensor | Sequence[int]


class Metapath:
    """A meta-path with a copy of its relations, from which rows can be built again and again."""

    def __init__(self, graph: "HeteroGraph", path: PathSpec, self_loops: bool = False, instances: bool = False) -> None:
        self.hops, self.instances = resolve(graph, path), instances
        self.self_loops = self_loops and self.hops[0].source == self.hops[-1].destination
        self._chain = [hop_csr(graph, hop) for hop in reversed(self.hops)]

    def adjacency(self, rows: Ids | None = None) -> Adjacency:
        device, num_dst = self._chain[0].indptr.device, self._chain[0].num_rows
        rows = torch.arange(num_dst) if rows is None else torch.as_tensor(rows, dtype=None if len(rows) else torch.long)
        rows = check_integers("rows", rows, dims=1).to(device, torch.int64)
        check_ids(rows[None], {"a destination in rows": num_dst})
        own = torch.arange(len(rows), device=device)
        dst, src = own, rows
        for step in self._chain:
            reached = step.select(src)
            keys = dst[reached.rows()] << 31 | reached.indices
            keys = keys if self.instances else keys.unique()
            dst, src = keys >> 31, keys & (2**31 - 1)
        if self.self_loops:
            lacking = ~torch.isin(own, dst[src == rows[dst]])
            dst, src = torch.cat([dst, own[lacking]]), torch.cat([src, rows[lacking]])
        indptr, indices, num_src = Csr.of(dst, src, len(rows), self._chain[-1].num_columns)
        return Adjacency(Layout(num_src, indptr, indices, distinct=not self.instances))


def metapath(
    graph: "HeteroGraph", path: PathSpec, self_loops: bool = False, *, instances: bool = False, rows: Ids | None = None
) -> Adjacency:
    """The pairs of nodes that a meta-path joins. The path's last type gathers from its first."""
    return Metapath(graph, path, self_loops, instances).adjacency(rows)
