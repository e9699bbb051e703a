"""Reads DGL's graphs and the checkpoints of its HAN example. Neither needs DGL itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.attributes import graph_from_attributes
from hetkern.graph.hetero import HeteroGraph, Relation
from hetkern.graph.path import PathSpec, resolve
from hetkern.nn.han import HAN


def graph_from_dgl(graph: Any, features: str = "feat", labels: str = "label") -> HeteroGraph:
    """The graph of a `DGLGraph`, with its train, val and test masks as the split "default".

    Args:
        graph: a heterogeneous or homogeneous graph. The latter's type is "_N" and its relation "_E", as in DGL.
        features, labels: the names of that node data.
    """
    _check_is_graph(graph)
    if graph.is_block:
        raise ValueError("a DGL block numbers its two sides apart; convert each relation with adjacency_from_dgl")
    return graph_from_attributes(
        {kind: graph.num_nodes(kind) for kind in graph.ntypes},
        {relation: torch.stack(graph.edges(etype=relation)) for relation in graph.canonical_etypes},
        {kind: graph.nodes[kind].data for kind in graph.ntypes},
        features,
        labels,
    )


def adjacency_from_dgl(graph: Any, etype: str | Relation | None = None) -> Adjacency:
    """One relation of a `DGLGraph` or a sampled block, with its parallel edges and in the order of its edge ids."""
    _check_is_graph(graph)
    relation = src, _, dst = graph.to_canonical_etype(etype)
    edges = torch.stack(graph.edges(etype=relation))
    return Adjacency.from_edge_index(edges, (graph.num_src_nodes(src), graph.num_dst_nodes(dst)))


def han_from_dgl(
    state_dict: Mapping[str, Tensor], graph: HeteroGraph, paths: Sequence[PathSpec | Sequence[str]], **options: Any
) -> HAN:
    """The `HAN` that computes what DGL's example does with these weights, on the graph's device.

    Args:
        state_dict: the example model's.
        graph: the graph to run on.
        paths: the example's meta-paths in its order, each as a list of edge type names or in hetkern's spelling.
        options: settings that a checkpoint does not hold, such as `dropout` or `multi_label`.
    """
    unread = dict(state_dict)

    def take(key: str) -> Tensor:
        if key not in unread:
            raise ValueError(f"the state_dict lacks {key!r}, which DGL's HAN example has for {len(paths)} meta-path(s)")
        return unread.pop(key)

    def of_paths(layer: int, key: str) -> Tensor:
        return torch.stack([take(f"layers.{layer}.gat_layers.{path}.{key}") for path in range(len(paths))])

    weights = {"classifier.weight": take("predict.weight"), "classifier.bias": take("predict.bias")}
    layers = max(1, len({key.split(".")[1] for key in unread if key.startswith("layers.")}))
    has_bias = "layers.0.gat_layers.0.bias" in unread  # early releases of DGL had none
    for layer in range(layers):
        scorer = f"layers.{layer}.semantic_attention.project"
        own = {
            "att_src": of_paths(layer, "attn_l").squeeze(1),
            "att_dst": of_paths(layer, "attn_r").squeeze(1),
            "projections.0.weight": of_paths(layer, "fc.weight").mT,
            "semantic.hidden.weight": take(f"{scorer}.0.weight"),
            "semantic.hidden.bias": take(f"{scorer}.0.bias"),
            "semantic.query": take(f"{scorer}.2.weight").squeeze(0),
        } | ({"semantic.bias": of_paths(layer, "bias")} if has_bias else {})
        weights |= {f"layers.{layer}.{key}": value for key, value in own.items()}
    if unread:
        raise ValueError(f"DGL's HAN example has no {next(iter(unread))!r} for {len(paths)} meta-path(s)")

    _, heads, width = weights["layers.0.att_src"].shape
    shape = {
        "layers": layers,
        "heads": heads,
        "width": width,
        "semantic_width": len(weights["layers.0.semantic.query"]),
    }
    settings = {"self_loops": False, "classes": len(weights["classifier.bias"]), "bias": has_bias} | options | shape
    spelled = [_spelled(graph, path) for path in paths]
    model = HAN.from_graph(graph, spelled, resolve(graph, spelled[0])[0].source, **settings)
    _check_fits(model, weights)
    model.load_state_dict(model.state_dict() | weights)
    return model


def _spelled(graph: HeteroGraph, path: Any) -> PathSpec:
    """A list of edge type names as a list of relations; any other spelling as it is."""
    if isinstance(path, str) or not all(isinstance(name, str) for name in path):
        return path
    hops = []
    for name in path:
        found = [relation for relation in graph.edges if relation[1] == name]
        if len(found) != 1:
            raise ValueError(f"the edge type {name!r} must name one of {list(graph.edges)}, but names {len(found)}")
        hops += found
    return hops


def _check_fits(model: HAN, weights: dict[str, Tensor]) -> None:
    if list(model.features) != [model.target] or model.featureless:
        raise ValueError(f"every meta-path must start and end in one node type that has features, got {model.paths}")
    for key, expected in model.state_dict().items():
        if key in weights and weights[key].shape != expected.shape:
            raise ValueError(
                f"{key} would have shape {list(weights[key].shape)}, expected {list(expected.shape)}: the graph "
                "must have the features that the model was trained on, and all layers the same number of heads"
            )


def _check_is_graph(graph: Any) -> None:
    if not hasattr(graph, "canonical_etypes"):
        raise TypeError(f"graph must be a DGLGraph, got {type(graph).__name__}")
