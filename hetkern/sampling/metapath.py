"""Samples meta-path neighbours straight from the relations, without multiplying a path out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.csr import hop_csr
from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.indexing import whole_number
from hetkern.graph.path import PathSpec, path_name, resolve
from hetkern.graph.table import TableAdjacency
from hetkern.ops.plain.draws import key_of
from hetkern.sampling.checks import Device, Ids, device_or, kernels_for, typed_ids
from hetkern.sampling.numbering import renumber

MAX_FANOUT = 1024
# Walkers on a path of several hops can meet at one node or reach a dead end, so more set out than are needed.
WALKERS_PER_NEIGHBOUR = 4


class Block(NamedTuple):
    """One layer's sampled graph.

    Attributes:
        nodes: for each type, the int64 ids of the layer's input rows. The destinations come first.
        num_dst: how many of each type's nodes are destinations. They are the next block's `nodes`.
        adjacencies: for each path that ends in a destination type, its edges between rows of `nodes`.
    """

    nodes: dict[str, Tensor]
    num_dst: dict[str, int]
    adjacencies: dict[str, Adjacency]

    def to(self, device: torch.device | str | int) -> "Block":
        nodes = {kind: ids.to(device) for kind, ids in self.nodes.items()}
        return Block(nodes, self.num_dst, {name: edges.to(device) for name, edges in self.adjacencies.items()})


class MetapathSampler:
    """Draws at most `fanout` distinct neighbours of each node on each meta-path.

    Over one hop they are a uniform choice. Over several, they are the first distinct ends of `4 * fanout` walks back
    along the path. Each walk alone is uniform, but walks that stand at one node are dealt out evenly over its
    neighbours, so a small neighbourhood is found whole.

    Args:
        graph: the relations that the paths use are copied, at 4 bytes an edge for each direction walked.
        metapaths: a list of paths, or a dict of them by the names that the blocks should use.
        fanout: a number for one layer, or one for each layer, the input layer first.
        self_loops: makes a node its own first neighbour where both ends of a path have one type.
        device: where sampling runs; by default the graph's.
        backend: "triton", "cpu" or "torch", which all draw the same neighbours.
    """

    def __init__(
        self,
        graph: HeteroGraph,
        metapaths: Sequence[PathSpec] | Mapping[str, PathSpec],
        fanout: int | Sequence[int] = 20,
        self_loops: bool = True,
        device: Device = None,
        backend: str | None = None,
    ) -> None:
        if isinstance(metapaths, str):
            raise TypeError(f"metapaths must be a list or a dict of paths, got the string {metapaths!r}")
        if not isinstance(metapaths, Mapping):
            metapaths = {path_name(graph, path): path for path in metapaths}
        fanouts = fanout if isinstance(fanout, Sequence) else [fanout]
        if not metapaths or not fanouts:
            raise ValueError(f"{'fanout' if metapaths else 'metapaths'} must not be empty")
        self.fanouts = [whole_number("fanout", each, 1, MAX_FANOUT) for each in fanouts]
        self.paths = {name: resolve(graph, path) for name, path in metapaths.items()}
        self.num_nodes, self.self_loops, self.backend = dict(graph.num_nodes), self_loops, backend
        self.device = device_or(graph.device, device)
        kernels_for("metapath_neighbours", backend, self.device)
        used = {hop for hops in self.paths.values() for hop in hops}
        self._relations = {hop: hop_csr(graph, hop).to(self.device) for hop in used}

    def sample(self, seeds: Mapping[str, Ids], seed: int = 0) -> list[Block]:
        """The blocks that lead to these nodes, the input layer first.

        A node's neighbours depend on the seed, the layer and the path's place in the list, and not on the batch.
        """
        return self.sample_checked(typed_ids("seeds", seeds, self.num_nodes, self.device), seed)

    def sample_checked(self, seeds: dict[str, Tensor], seed: int, static: bool = False) -> list[Block]:
        """`sample`, for contiguous int64 seeds known to be in range and on the device. `static` is `HANLoader`'s."""
        blocks: list[Block] = []
        for layer, fanout in enumerate(reversed(self.fanouts)):
            tables = {
                name: self._neighbours(name, seeds[hops[-1].destination], fanout, key_of("metapath", seed, layer, nth))
                for nth, (name, hops) in enumerate(self.paths.items())
                if hops[-1].destination in seeds
            }
            blocks.insert(0, self._block(seeds, tables, static))
            seeds = blocks[0].nodes
        return blocks

    def _neighbours(self, name: str, seeds: Tensor, fanout: int, key: int) -> Tensor:
        """int32 [seeds, fanout], with trailing -1."""
        hops = self.paths[name]
        indptrs, indices, _ = zip(*(self._relations[hop] for hop in reversed(hops)), strict=True)
        self_loops = self.self_loops and hops[0].source == hops[-1].destination
        if not all(tensor.numel() for tensor in (seeds, *indices)):
            own = seeds[:, None].int() if self_loops else seeds.new_full((len(seeds), 1), -1, dtype=torch.int32)
            return torch.nn.functional.pad(own, (0, fanout - 1), value=-1)
        walkers = fanout * (WALKERS_PER_NEIGHBOUR if len(hops) > 1 else 1)
        ops = kernels_for("metapath_neighbours", self.backend, self.device)
        return ops.metapath_neighbours(indptrs, indices, seeds, fanout, walkers, self_loops, key)

    def _block(self, seeds: dict[str, Tensor], tables: dict[str, Tensor], static: bool) -> Block:
        nodes, adjacencies = {}, {}
        for kind, count in self.num_nodes.items():
            if names := [name for name in tables if self.paths[name][0].source == kind]:
                own = seeds[kind] if kind in seeds else torch.empty(0, dtype=torch.int64, device=self.device)
                nodes[kind], renumbered = renumber(own, [tables[name] for name in names], count, padded=static)
                for name, table in zip(names, renumbered, strict=True):
                    adjacencies[name] = TableAdjacency(table, nodes[kind].shape[0], static)
            elif kind in seeds:
                nodes[kind] = seeds[kind]
        num_dst = {kind: ids.shape[0] for kind, ids in seeds.items()}
        return Block(nodes, num_dst, {name: adjacencies[name] for name in tables})
