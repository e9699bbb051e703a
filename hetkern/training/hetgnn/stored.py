"""Applies a finished HetGNN run to its own graph, or to one with new nodes."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hetkern.content import ContentRecipe
from hetkern.graph.hetero import HeteroGraph
from hetkern.nn.hetgnn import ByType, HetGNN
from hetkern.sampling import NeighbourTable, WalkGraph, restart_neighbours
from hetkern.sampling.checks import Ids, typed_ids
from hetkern.training.hetgnn.inference import embed_nodes
from hetkern.training.hetgnn.links import held_out_key, split_edges
from hetkern.training.matching import known_rows
from hetkern.training.run import Run

OWN_CONTENT = "own content"  # the name of the first of the type weights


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
    known = {kind: known_rows(run.nodes, graph, kind) for kind in graph.num_nodes}
    graph = _without_held_out(graph, run, known)
    recipe = ContentRecipe.from_tensors(run.extras, config["adjacent"])
    walked = any(walks.any() for walks in recipe.walks.values())  # not where the training graph had no edges
    recipe.walks = {kind: pad(walks, (0, 0, 0, 1))[known[kind]] for kind, walks in recipe.walks.items()}
    if walked and not any(walks.any() for walks in recipe.walks.values()):
        raise ValueError("the graph shares no node with the training graph, so the run's walk vectors do not apply")
    with torch.random.fork_rng(devices=[]):
        network = Network(config)
    network.load_state_dict(run.weights)
    walker = WalkGraph(graph, device)
    table = NeighbourTable(walker, _neighbours(run, graph, walker, known))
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
    """The graph with every type of the training graph in the same order."""
    if unknown := [kind for kind in graph.num_nodes if kind not in trained.num_nodes]:
        raise ValueError(f"the graph has the node type {unknown[0]!r}, but the run knows {list(trained.num_nodes)}")
    if strange := [relation for relation in graph.edges if relation not in trained.edges]:
        known = ", ".join(map("/".join, trained.edges))
        raise ValueError(f"the graph has the relation {'/'.join(strange[0])}, but the run knows {known}")
    num_nodes = {kind: graph.num_nodes.get(kind, 0) for kind in trained.num_nodes}
    if list(num_nodes) == list(graph.num_nodes) and graph.edges.keys() == trained.edges.keys():
        return graph
    return dataclasses.replace(graph, num_nodes=num_nodes, edges=trained.edges | graph.edges)


def _without_held_out(graph: HeteroGraph, run: Run, known: ByType) -> HeteroGraph:
    """Less the pairs that training held out, so that the nodes around them keep the embeddings that were scored."""
    edges = dict(graph.edges)
    for source, name, end in run.nodes.edges:
        if (pairs := run.extras.get(held_out_key((source, name, end)))) is not None:
            rows = [_places(known[kind], run.nodes.num_nodes[kind]) for kind in (source, end)]
            pairs, test = torch.stack([rows[0][pairs[0]], rows[1][pairs[1]]]), (source, f"{name}_test", end)
            edges[test] = torch.cat([edges.get(test, pairs[:, :0]), pairs[:, pairs.amin(0) >= 0]], 1)
    return split_edges(dataclasses.replace(graph, edges=edges) if run.config["hold_out"] else graph)[0]


def _places(known: Tensor, count: int) -> Tensor:
    """The row of each training node in the graph, or -1."""
    return torch.full((count + 1,), -1).index_put_((known,), torch.arange(len(known)))[:-1]


def _neighbours(run: Run, graph: HeteroGraph, walker: WalkGraph, known: ByType) -> ByType:
    """Each node's sampled neighbours, whatever the order of the rows and whichever unrelated nodes there are.

    A walk depends on its random stream and on the order in which nodes list their neighbours. So the walks run with
    the training nodes in their old order and on their old streams. New nodes follow by name, and share one stream.
    """
    orders = {kind: _walking_order(graph, kind, rows) for kind, rows in known.items()}
    *firsts, spare = itertools.accumulate(run.nodes.num_nodes.values(), initial=0)
    streams = [torch.where(rows >= 0, rows + first, spare) for rows, first in zip(known.values(), firsts, strict=True)]
    order = torch.cat([orders[kind] + first for kind, first in walker.first.items()])
    if not torch.equal(order, torch.arange(walker.size)):
        rank = {kind: own.argsort() for kind, own in orders.items()}
        edges = {key: torch.stack([rank[key[0]][a], rank[key[2]][b]]) for key, (a, b) in graph.edges.items()}
        walker = WalkGraph(HeteroGraph(graph.num_nodes, edges), walker.device)
    # The visits are shared out among these types, so they must be those of training.
    walker = copy.copy(walker)
    walker.reachable = [kind for kind in walker.types if run.extras[f"walks.{kind}"].any()]
    found = restart_neighbours(walker, streams=torch.cat(streams)[order], **run.config["neighbours"])
    rows = _places(order, walker.size).to(walker.device)
    return {kind: pad(orders[kind], (0, 1), value=-1).to(table)[table[rows]] for kind, table in found.items()}


def _walking_order(graph: HeteroGraph, kind: str, known: Tensor) -> Tensor:
    old, new = (known >= 0).nonzero().flatten(), (known < 0).nonzero().flatten()
    if kind in graph.ids:
        new = torch.tensor(sorted(new.tolist(), key=graph.ids[kind].__getitem__), dtype=torch.int64)
    return torch.cat([old[known[old].argsort()], new])
