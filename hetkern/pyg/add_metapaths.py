"""PyG's AddMetaPaths, without multiplying the paths out."""

import warnings
from typing import Any

import torch
import torch_geometric.transforms
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.transforms.add_metapaths import postprocess

from hetkern.graph.hetero import HeteroGraph, Relation
from hetkern.graph.path import Hop
from hetkern.pyg.hetero_data import node_counts, plain_edge_index
from hetkern.pyg.metapath_index import MetaPathIndex

_ALIASES = {"drop_orig_edges", "drop_unconnected_nodes"}


class AddMetaPaths(torch_geometric.transforms.AddMetaPaths):
    """`torch_geometric.transforms.AddMetaPaths`, with the same arguments and the same set of edges.

    Each new `edge_index` is a `MetaPathIndex`, which hetkern's layers take without listing its edges. It holds a
    pair once even where the input repeats an edge. `weighted` and `max_sample` need every edge, so they run in PyG.
    """

    def __init__(
        self,
        metapaths: list[list[tuple[str, ...]]],
        drop_orig_edge_types: bool = False,
        keep_same_node_type: bool = False,
        drop_unconnected_node_types: bool = False,
        max_sample: int | None = None,
        weighted: bool = False,
        **kwargs: Any,
    ) -> None:
        if unknown := sorted(set(kwargs) - _ALIASES):
            warnings.warn(f"AddMetaPaths ignores the unknown argument {', '.join(unknown)}", stacklevel=2)
        drops = drop_orig_edge_types, keep_same_node_type, drop_unconnected_node_types
        super().__init__(metapaths, *drops, max_sample, weighted, **kwargs)

    def forward(self, data: HeteroData) -> HeteroData:
        paths = [[_relation(data, hop) for hop in path] for path in self.metapaths]
        if self.weighted or self.max_sample is not None:
            return super().forward(data)
        original = data.edge_types
        edges = {relation: plain_edge_index(data[relation]) for path in paths for relation in path}
        hops = _hops(edges)
        graph = HeteroGraph(node_counts(data, edges), {hop.key: edges[hop.key] for hop in hops.values()})
        data.metapath_dict = {}
        for number, (path, as_given) in enumerate(zip(paths, self.metapaths, strict=True)):
            relation = path[0][0], f"metapath_{number}", path[-1][2]
            dtype = torch.int32 if edges[path[0]].dtype == torch.int32 else torch.int64
            data[relation].edge_index = MetaPathIndex.of(graph.metapath([hops[step] for step in path]), dtype)
            data.metapath_dict[relation] = as_given
        postprocess(
            data, original, self.drop_orig_edge_types, self.keep_same_node_type, self.drop_unconnected_node_types
        )
        return data


def _relation(data: HeteroData, hop: tuple[str, ...]) -> Relation:
    """The edge type that a hop names, in full or by its two ends."""
    found = [relation for relation in data.edge_types if tuple(hop) in (relation, relation[::2])]
    if len(found) != 1:
        problem = f"could be any of {found}" if found else f"is not among the edge types {data.edge_types}"
        raise ValueError(f"the meta-path hop {hop} {problem}")
    return found[0]


def _hops(edges: dict[Relation, Tensor]) -> dict[Relation, Hop]:
    """Each relation as a hop. One that `ToUndirected` made walks its original backwards, and so needs no sorting."""
    hops: dict[Relation, Hop] = {}
    for relation, index in edges.items():
        backwards = (hop.flipped() for hop in hops.values() if (hop.destination, hop.source) == relation[::2])
        twins = (hop for hop in backwards if hop.reverse and _is_flipped(index, edges[hop.key]))
        hops[relation] = next(twins, Hop(*relation))
    return hops


def _is_flipped(index: Any, other: Any) -> bool:
    dense = all(isinstance(edges, Tensor) and edges.layout == torch.strided for edges in (index, other))
    return dense and (index.device, index.dtype) == (other.device, other.dtype) and index.equal(other.flip(0))
