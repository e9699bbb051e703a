"""HAN's forward pass on one rank's share of the nodes, a piece at a time.

Semantic weights are a mean over all nodes of a type, so each layer takes two passes: the first attends and sums
the scores, over pieces and then over ranks, and the second combines. The result equals `HAN.embed`, and so do its
gradients once they are summed over ranks.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.sparse_features import Features
from hetkern.nn.han import HAN
from hetkern.nn.han_layer import HANLayer, Projected
from hetkern.nn.han_semantic import SemanticAttention
from hetkern.ops.stacked import stacked
from hetkern.training.world import World

CHUNK = 1 << 16  # rows: enough to fill a GPU, at some tens of MiB for each temporary


class Piece(NamedTuple):
    """One meta-path's edges into the next run of destinations."""

    adjacency: Adjacency
    sources: Tensor | None = None  # the ids of its sources, where they are not all nodes


class Embedded(NamedTuple):
    embeddings: dict[str, Tensor]  # the last layer's, by type
    weights: list[dict[str, Tensor]]  # for each layer, each meta-path's semantic weight, as a mean over nodes


def embed_share(
    model: HAN,
    x: Mapping[str, Iterable[Features]],
    pieces: Mapping[str, Iterable[Piece]],
    num_nodes: Mapping[str, int],
    world: World,
    chunk: int = CHUNK,
) -> Embedded:
    """Embeds this rank's share of the nodes, with the model's stored semantic weights if it has any.

    Args:
        x: the first layer's input for this rank's share of each type, as one or more runs of rows.
        pieces: each meta-path's edges into that share. Every layer goes through them, and through `x`, anew.
    """
    by_layer = []
    for layer in model.layers:
        projected = {kind: _project(layer, kind, x[kind]) for kind in layer.touching}
        outputs: dict[str, list[Tensor]] = {}
        weights: dict[str, Tensor] = {}
        for kind, names in layer.into.items():
            messages = []
            for name in names:
                source = layer.paths[name][0]
                s_dst, (h, s_src, _) = projected[kind][name].s_dst, projected[source].pop(name)
                h, s_src = (world.gather(own, num_nodes[source]) for own in (h, s_src))
                messages.append(_attend(layer, pieces[name], h, s_src, s_dst).split(chunk))
            outputs[kind], means = _combine(layer.semantic, kind, messages, num_nodes[kind], world)
            weights |= dict(zip(names, means, strict=True))
        x = {**x, **outputs}
        by_layer.append(weights)
    return Embedded({kind: stacked(parts) for kind, parts in outputs.items()}, by_layer)


def _project(layer: HANLayer, kind: str, x: Iterable[Features]) -> dict[str, Projected]:
    parts = [layer.project(kind, rows) for rows in x]
    return {
        name: Projected(*map(stacked, zip(*(part.pop(name) for part in parts), strict=True)))
        for name in layer.touching[kind]
    }


def _attend(layer: HANLayer, pieces: Iterable[Piece], h: Tensor, s_src: Tensor, s_dst: Tensor) -> Tensor:
    messages, first = [], 0
    for adjacency, sources in pieces:
        chosen = (h, s_src) if sources is None else (h[sources], s_src[sources])
        messages.append(layer.attend(adjacency, *chosen, s_dst[first : first + adjacency.num_dst]))
        first += adjacency.num_dst
    return stacked(messages)


def _combine(
    semantic: SemanticAttention, kind: str, messages: list[tuple[Tensor, ...]], count: int, world: World
) -> tuple[list[Tensor], Tensor]:
    """From each path's messages in chunks: the embeddings in chunks, and each path's mean weight."""

    def chunks() -> Iterable[Tensor]:
        return map(torch.stack, zip(*messages, strict=True))

    def mean(values: Iterable[Tensor]) -> Tensor:
        return world.sum(torch.stack([value.sum(1) for value in values]).sum(0)) / max(count, 1)

    if semantic.mode == "node":
        own = [semantic.weights(kind, chunk) for chunk in chunks()]
        return [semantic.combine(kind, *pair) for pair in zip(chunks(), own, strict=True)], mean(own)
    if semantic.has_stored and not semantic.training:
        weights = semantic.stored[semantic.spans[kind]].clone()
    else:
        weights = mean(semantic.scores(kind, chunk) for chunk in chunks()).softmax(0)
    return [semantic.combine(kind, chunk, weights) for chunk in chunks()], weights
