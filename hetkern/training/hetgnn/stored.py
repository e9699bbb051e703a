"""Applies a finished HetGNN run to its own graph, or to one with new nodes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetkern.content import ContentRecipe
from hetkern.graph.hetero import HeteroGraph
from hetkern.nn.hetgnn import ByType, HetGNN
from hetkern.sampling import NeighbourTable, WalkGraph, restart_neighbours
from hetkern.sampling.checks import Ids, typed_ids
from hetkern.training.hetgnn.inference import embed_nodes
from hetkern.training.hetgnn.links import split_edges
from hetkern.training.run import Run


class Network(nn.Module):
    """What a run's weights belong to: the encoder, and a linear classifier where there are labels."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.encoder = HetGNN(config["widths"], config["dim"], config["dropout"])
        self.classifier = None if config["target"] is None else nn.Linear(config["dim"], config["classes"])


class Embedded(NamedTuple):
    """What a run makes of some nodes. The tensors are in host memory, by node type, with a row for each node.

    Attributes:
        embeddings: [nodes, dim].
        logits: [nodes, classes], for the labelled type if it is among them.
        type_weights: [nodes, 1 + types]: the weight of a node's own content, then of its neighbours of each of `types`.
        types: the node types, sorted.
        neighbours: `neighbours[c][t]` is [nodes of type c, k] ids of type t, most visited first, with trailing -1.
    """

    embeddings: ByType
    logits: ByType
    type_weights: ByType
    types: tuple[str, ...]
    neighbours: dict[str, ByType]


@torch.no_grad()
def embed_graph(
    run: Run, graph: HeteroGraph, nodes: Mapping[str, Ids] | None = None, device: torch.device | str = "cpu"
) -> Embedded:
    """Embeds these nodes of `graph`, by default all, with no training.

    Nodes are matched with the training graph's by their names, or by their numbers where they have none. A node that
    training never met takes its walk vector from its neighbours.
    """
    if run.model != "hetgnn":
        raise ValueError(f"the run must be of hetgnn, got one of {run.model}")
    config, given = run.config, graph.num_nodes
    graph = _in_schema(graph.to("cpu"), run.nodes)
    recipe = ContentRecipe.from_tensors(run.extras, config["adjacent"])
    recipe.walks = {kind: _matched(walks, run.nodes, graph, kind) for kind, walks in recipe.walks.items()}
    if not any(walks.any() for walks in recipe.walks.values()):
        raise ValueError("the graph shares no node with the training graph, so the run's walk vectors do not apply")
    with torch.random.fork_rng(devices=[]):
        network = Network(config)
    network.load_state_dict(run.weights)
    walker = WalkGraph(graph, device)
    table = NeighbourTable(walker, restart_neighbours(walker, **config["neighbours"]))
    ids = typed_ids("nodes", nodes or {kind: torch.arange(n) for kind, n in given.items()}, given, walker.device)
    embeddings, weights = embed_nodes(network.encoder.to(device), recipe.items(graph, walker), table, nodes and ids)
    logits = {
        kind: network.classifier(embeddings[kind]) for kind in ids if network.classifier and kind == config["target"]
    }
    neighbours = {
        centre: {kind: found[rows + walker.first[centre]].cpu() for kind, found in table.neighbours.items()}
        for centre, rows in ids.items()
    }
    embeddings, weights = ({kind: x[kind] for kind in ids} for x in (embeddings, weights))
    return Embedded(embeddings, logits, weights, network.encoder.types, neighbours)


def _in_schema(graph: HeteroGraph, trained: HeteroGraph) -> HeteroGraph:
    """The graph less its test relations, with every type of the training graph in the same order."""
    if unknown := [kind for kind in graph.num_nodes if kind not in trained.num_nodes]:
        raise ValueError(f"the graph has the node type {unknown[0]!r}, but the run knows {list(trained.num_nodes)}")
    if strange := [relation for relation in graph.edges if relation not in trained.edges]:
        known = ", ".join(map("/".join, trained.edges))
        raise ValueError(f"the graph has the relation {'/'.join(strange[0])}, but the run knows {known}")
    num_nodes = {kind: graph.num_nodes.get(kind, 0) for kind in trained.num_nodes}
    return split_edges(dataclasses.replace(graph, num_nodes=num_nodes, edges=trained.edges | graph.edges))[0]


def _matched(walks: Tensor, trained: HeteroGraph, graph: HeteroGraph, kind: str) -> Tensor:
    """The stored walk vectors in this graph's order, with zeros for new nodes."""
    count = graph.num_nodes[kind]
    if count and (kind in trained.ids) != (kind in graph.ids):
        raise ValueError(f"nodes of type {kind!r} have ids in only one of this graph and the training graph")
    if kind in graph.ids:
        row_of = {name: row for row, name in enumerate(trained.node_names(kind))}
        rows = torch.tensor([row_of.get(name, len(walks)) for name in graph.ids[kind]], dtype=torch.int64)
    elif 0 < count < len(walks):
        raise ValueError(
            f"nodes of type {kind!r} have no ids, so all {len(walks):,} of training must keep their numbers"
        )
    else:
        rows = torch.arange(count).clamp_(max=len(walks))
    return torch.nn.functional.pad(walks, (0, 0, 0, 1))[rows]
