"""Cuts the part that some centre nodes need out of HetGNN's table of neighbours."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.fields import check_type
from hetkern.ops.checks import INTEGERS, check_tensor
from hetkern.ops.neighbour_table import check_neighbours
from hetkern.sampling.checks import Ids, typed_ids
from hetkern.sampling.numbering import renumber
from hetkern.sampling.walks import WalkGraph


class NeighbourBlock(NamedTuple):
    """The structure that `hetkern.nn.HetGNN` takes.

    Attributes:
        nodes: for each type, the int64 ids whose content is needed.
        centres: for each type to embed, its int64 rows of `nodes`.
        neighbours: `neighbours[c][t]` is int32 [centres of type c, k] rows of `nodes[t]`, with trailing -1.
    """

    nodes: dict[str, Tensor]
    centres: dict[str, Tensor]
    neighbours: dict[str, dict[str, Tensor]]


class NeighbourTable:
    """Every node's neighbours of each type, as `restart_neighbours(walker)` gives them."""

    def __init__(self, walker: WalkGraph, neighbours: Mapping[str, Tensor]) -> None:
        for kind, table in neighbours.items():
            check_type("neighbours", kind, walker.num_nodes)
            check_tensor(f"neighbours[{kind!r}]", table, (walker.size, "k"), walker.device, INTEGERS)
            check_neighbours(table, walker.num_nodes[kind])
        self.walker, self.neighbours = walker, {kind: table.int() for kind, table in neighbours.items()}

    def block(self, centres: Mapping[str, Ids], static: bool = False) -> NeighbourBlock:
        """What embedding these nodes takes. Each node that they need appears once in `nodes`.

        With `static`, shapes follow from the number of centres alone, as a CUDA graph needs: a type's `nodes` are
        all of its nodes, in order, or else padded to the most that the centres could need.
        """
        return self.block_checked(typed_ids("centres", centres, self.walker.num_nodes, self.walker.device), static)

    def block_checked(self, centres: dict[str, Tensor], static: bool) -> NeighbourBlock:
        """`block`, for int64 centres known to be in range and on the walker's device."""
        rows = torch.cat([ids + self.walker.first[kind] for kind, ids in centres.items()])
        sizes = [len(ids) for ids in centres.values()]
        block = NeighbourBlock({}, dict(centres), {kind: {} for kind in centres})
        for kind, count in self.walker.num_nodes.items():
            own = centres.get(kind, rows[:0])
            found = [self.neighbours[kind].index_select(0, rows)] if kind in self.neighbours else []
            if static and count <= len(own) + sum(table.numel() for table in found):
                block.nodes[kind] = torch.arange(count, device=rows.device)
            else:
                block.nodes[kind], (own, *found) = renumber(rows[:0], [own, *found], count, padded=static)
                if kind in centres:
                    block.centres[kind] = own.long()
            for table in found:
                for centre, part in zip(centres, table.split(sizes), strict=True):
                    block.neighbours[centre][kind] = part
        return block
