"""HAN's embeddings of every node, in memory that follows the nodes and not the edges or the features."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.memory import MetapathTooLargeError, available_bytes
from hetkern.graph.metapath import Metapath
from hetkern.graph.path import resolve
from hetkern.nn.han import HAN
from hetkern.sampling.features import Fetcher
from hetkern.sampling.metapath import MetapathSampler
from hetkern.training.han.pieces import CHUNK, Embedded, Piece, embed_share
from hetkern.training.run import Run
from hetkern.training.world import World

PIECE_BYTES = 1 << 31  # the most that one piece of a meta-path should take


def han_from_run(run: Run, backend: str | None = None) -> HAN:
    """The trained model, with its stored semantic weights, on the CPU and in evaluation mode."""
    if run.model != "han":
        raise ValueError(f"this is a run of {run.model}, not of han")
    model = HAN.from_config(run.config["model"], backend)
    model.load_state_dict(run.weights)
    return model.eval()


@torch.no_grad()
def infer(
    model: HAN,
    graph: HeteroGraph,
    *,
    instances: bool = False,
    fanout: int | None = None,
    seed: int = 0,
    known: Mapping[str, Tensor] | None = None,
    chunk: int = CHUNK,
    world: World | None = None,
    report: Callable[[str], None] | None = None,
) -> Embedded:
    """Embeds every node on the model's device, as `HAN.embed` would in evaluation mode.

    The graph may lie in host memory or a memory map. A model that has stored semantic weights uses them; any other
    stores this graph's.

    Args:
        instances: count each instance of a path as an edge.
        fanout: see at most this many neighbours on each path, drawn with `seed`. The result is then not exact.
        known: for a featureless type of a new graph, each node's id in training, or -1 for a new node.
        chunk: the rows that are fetched, sampled or combined at a time.
        world: the ranks that share the work. Each gets the whole result.
        report: takes a line of progress for each piece of a path that is too large to be built whole.
    """
    world = world or World(next(model.parameters()).device)
    check_inputs(model.eval(), graph)
    x = {kind: _Again(partial(_inputs, model, graph, kind, known or {}, chunk, world)) for kind in input_types(model)}
    relations = relations_for(model, graph, world.device)
    if fanout is None:
        make_pieces = partial(_exact_pieces, model, relations, instances, world, report)
    else:
        make_pieces = partial(_sampled_pieces, model, relations, fanout, seed, chunk, world)
    pieces = {name: _Again(partial(make_pieces, name)) for name in model.paths}
    return finish_share(model, embed_share(model, x, pieces, graph.num_nodes, world, chunk), graph.num_nodes, world)


def finish_share(model: HAN, share: Embedded, num_nodes: Mapping[str, int], world: World) -> Embedded:
    """Stores the semantic weights in the model, and gathers the embeddings of all ranks."""
    for layer, weights in zip(model.layers, share.weights, strict=True):
        layer.semantic.store({kind: torch.stack([weights[n] for n in names]) for kind, names in layer.into.items()})
    return share._replace(embeddings={kind: world.gather(z, num_nodes[kind]) for kind, z in share.embeddings.items()})


def check_inputs(model: HAN, graph: HeteroGraph) -> None:
    for kind in input_types(model):
        if kind not in graph.num_nodes:
            raise ValueError(f"the model needs the node type {kind!r}, but the graph has {list(graph.num_nodes)}")
    for kind, wanted in model.features.items():
        if (width := graph.x[kind].shape[1] if kind in graph.x else 0) != wanted:
            raise ValueError(f"the model takes {wanted} features of {kind!r}, but the graph has {width}")


def input_types(model: HAN) -> list[str]:
    return [*model.features, *model.featureless]


def relations_for(model: HAN, graph: HeteroGraph, device: torch.device) -> HeteroGraph:
    """On a device, the relations that the model's meta-paths walk, and nothing else of the graph."""
    used = {hop.key for path in model.spellings.values() for hop in resolve(graph, path)}
    part = copy.copy(graph)
    part.edges = {key: edges for key, edges in graph.edges.items() if key in used}
    part.x, part.y, part.splits = {}, {}, {}
    return part.to(device)


def ids_of(rows: range, device: torch.device) -> Tensor:
    return torch.arange(rows.start, rows.stop, device=device)


@dataclass
class _Again[Item]:
    """An iterable that starts a new generator for each pass."""

    start: Callable[[], Iterator[Item]]

    def __iter__(self) -> Iterator[Item]:
        return self.start()


def _runs(rows: range, length: int) -> list[range]:
    """At least one, so that a rank with no rows takes the same steps as the others."""
    return [rows[first : first + length] for first in range(0, max(len(rows), 1), length)]


def _inputs(
    model: HAN, graph: HeteroGraph, kind: str, known: Mapping[str, Tensor], chunk: int, world: World
) -> Iterator[Tensor]:
    for rows in _runs(world.share(graph.num_nodes[kind]), chunk):
        ids = ids_of(rows, world.device)
        if kind in model.features:
            yield Fetcher(world.device).start(graph.x[kind], ids)()
        else:
            ids = known[kind][rows.start : rows.stop].to(world.device) if kind in known else ids
            yield model.inputs({}, {kind: ids})[kind]  # type: ignore[misc]


def _exact_pieces(
    model: HAN, graph: HeteroGraph, instances: bool, world: World, report: Callable[[str], None] | None, name: str
) -> Iterator[Piece]:
    """A path that is small enough is one piece, however many nodes it has: bicliques are cheapest whole."""
    path = Metapath(graph, model.spellings[name], model.options.self_loops, instances)
    size, own = path.footprint(), world.share(path.num_dst)
    budget = min(PIECE_BYTES, available_bytes(world.device) // 4)
    left = _runs(own, max(path.num_dst * budget // max(size.nbytes, 1), 1))[::-1]
    while left:
        rows = left.pop()
        if report and len(rows) < len(own):
            done = (rows.start - own.start) / len(own)
            report(f"exact inference on {name}: {done:.0%} of {size.edges:.1e} edges (--inference sampled is quicker)")
        try:
            yield Piece(path.adjacency(None if len(rows) == path.num_dst else ids_of(rows, world.device)))
        except MetapathTooLargeError:  # these rows have far more edges than the average
            if len(rows) < 2:
                raise
            left += _runs(rows, (len(rows) + 1) // 2)[::-1]


def _sampled_pieces(
    model: HAN, graph: HeteroGraph, fanout: int, seed: int, chunk: int, world: World, name: str
) -> Iterator[Piece]:
    source, destination = model.paths[name]
    sampler = MetapathSampler(graph, {name: model.spellings[name]}, fanout, model.options.self_loops)
    for rows in _runs(world.share(graph.num_nodes[destination]), chunk):
        (block,) = sampler.sample({destination: ids_of(rows, world.device)}, seed)
        yield Piece(block.adjacencies[name], block.nodes[source])
