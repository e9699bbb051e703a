"""Converts between `HeteroGraph` and PyG's `HeteroData`."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import EdgeStorage
from torch_geometric.utils import index_to_mask, to_edge_index

from hetkern.graph.attributes import graph_from_attributes
from hetkern.graph.hetero import HeteroGraph, Relation, Split
from hetkern.pyg.metapath_index import MetaPathIndex


def from_hetero_data(data: HeteroData) -> HeteroGraph:
    """The graph of a `HeteroData`: its edges, `x`, `y`, and its train, val and test masks as the split "default".

    A relation becomes a sorted set of pairs, and attributes of other names are left out.
    """
    if not isinstance(data, HeteroData):
        raise TypeError(f"data must be a torch_geometric.data.HeteroData, got {type(data).__name__}")
    edges = {relation: plain_edge_index(store) for relation, store in data.edge_items()}
    return graph_from_attributes(node_counts(data, edges), edges, dict(data.node_items()))


def to_hetero_data(graph: HeteroGraph, split: str | None = None, reverse: bool = False) -> HeteroData:
    """A `HeteroData` that shares the graph's tensors, except that sparse features become dense.

    Args:
        graph: the graph.
        split: the split to write as `train_mask`, `val_mask` and `test_mask`; by default the first.
        reverse: adds a relation "rev_r" for each "r", so that PyG's layers can pass messages both ways.
    """
    if split is not None and split not in graph.splits:
        raise ValueError(f"split must be one of {list(graph.splits)}, got {split!r}")
    data = HeteroData()
    for kind, count in graph.num_nodes.items():
        data[kind].num_nodes = count
    for kind, x in graph.x.items():
        data[kind].x = x.to_dense()
    for kind, y in graph.y.items():
        data[kind].y = y
    for relation, edges in graph.edges.items():
        data[relation].edge_index = edges
    for (src, name, dst), edges in graph.edges.items() if reverse else ():
        if (dst, f"rev_{name}", src) in graph.edges:
            raise ValueError(f"cannot add the reverse of {src}/{name}/{dst}: the graph has {dst}/rev_{name}/{src}")
        data[dst, f"rev_{name}", src].edge_index = edges.flip(0)
    if graph.splits:
        store = data[graph.labelled_type]
        for part, nodes in zip(Split._fields, graph.splits[split or next(iter(graph.splits))], strict=True):
            store[f"{part}_mask"] = index_to_mask(nodes, store.num_nodes)
    return data


def node_counts(data: HeteroData, edges: Mapping[Relation, Tensor]) -> dict[str, int]:
    """Each type's count. A type that holds nothing to count goes up to its largest id in these edges."""
    known = {kind: store.num_nodes for kind, store in data.node_items()}
    counts = {kind: count or 0 for kind, count in known.items()}
    for (src, _, dst), edge_index in edges.items():
        for kind, ids in zip((src, dst), edge_index, strict=False):
            if known.get(kind) is None:
                counts[kind] = max(counts.get(kind, 0), int(ids.max()) + 1 if ids.numel() else 0)
    return counts


def plain_edge_index(store: EdgeStorage) -> Tensor:
    """An edge type's [2, edges] as a plain tensor, however the store holds them."""
    if "edge_index" not in store and isinstance(store.get("adj_t"), torch.Tensor):
        return to_edge_index(store.adj_t.to_sparse_csr())[0].flip(0)
    if not hasattr(store, "edge_index"):
        raise ValueError(f"the edge type {store._key} has neither edge_index nor adj_t")
    edges = store.edge_index
    if isinstance(edges, MetaPathIndex):
        return edges.listed()
    return edges.as_tensor() if isinstance(edges, EdgeIndex) else edges
