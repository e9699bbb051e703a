"""The Heterogeneous Graph Attention Network (Wang et al., WWW 2019)."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.path import PathSpec, path_name, resolve, spelling
from hetkern.graph.sparse_features import Features, as_features, compact
from hetkern.nn.han_embedding import NodeVectors
from hetkern.nn.han_layer import HANLayer
from hetkern.nn.han_options import HANOptions
from hetkern.ops.checks import is_bare_linear
from hetkern.ops.classifier_loss import classifier_loss
from hetkern.ops.plain.classifier_loss import logits_loss

_CONFIG_VERSION = 1


class Block(Protocol):
    """One layer's part of a sampled graph."""

    @property
    def nodes(self) -> Mapping[str, Tensor]: ...

    @property
    def adjacencies(self) -> Mapping[str, Adjacency]: ...


Inputs = Mapping[str, Features]
Graph = Mapping[str, Adjacency] | Sequence[Block]


class PathScores(NamedTuple):
    """What one meta-path contributes in one layer."""

    weight: Tensor  # its semantic weight: a scalar, or [destinations] where each node has its own
    s_src: Tensor  # [sources, heads], for `Adjacency.attention_weights`
    s_dst: Tensor  # [destinations, heads]


class HAN(nn.Module):
    """Attention along each meta-path, attention over the paths, and a linear classifier.

    The methods that run the model take `x`, each type's [nodes, features] (dense or sparse), and `graph`: either
    the adjacency of each meta-path by name, or sampled blocks, one for each layer. `prepare` makes both.

    Args:
        features: the feature width of each node type that has features.
        paths: each meta-path's name, and its (source type, destination type).
        target: the type to embed and classify. With None, every type that a path ends in is embedded.
        classes: the number of classes, or 0 for no classifier.
        multi_label: whether a node may have several classes.
        featureless: the node count of each type without features. Each such node learns a vector.
        spellings: how `prepare` finds a path in a graph, where its name does not say.
        backend: one of `hetkern.backends()`; by default the fastest.
        options: the fields of `HANOptions`.
    """

    def __init__(
        self,
        features: Mapping[str, int],
        paths: Mapping[str, Sequence[str]],
        target: str | None = None,
        classes: int = 0,
        *,
        multi_label: bool = False,
        featureless: Mapping[str, int] | None = None,
        spellings: Mapping[str, str] | None = None,
        backend: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.options, self.backend = HANOptions(**options), backend
        self.target, self.classes, self.multi_label = target, classes, multi_label
        self.paths = {name: (source, destination) for name, (source, destination) in paths.items()}
        self.spellings = {name: (spellings or {}).get(name, name) for name in paths}
        if classes and target is None:
            raise ValueError("a classifier needs a target type, got None")
        by_layer = _paths_by_layer(self.paths, target, self.options.layers)
        used = {kind for ends in self.paths.values() for kind in ends}
        self.features = {kind: width for kind, width in features.items() if kind in used}
        self.featureless = {kind: count for kind, count in (featureless or {}).items() if kind in used - set(features)}

        hidden = self.options.heads * self.options.width
        self.vectors = nn.ModuleList(NodeVectors(count, hidden) for count in self.featureless.values())
        widths = self.features | dict.fromkeys(self.featureless, hidden)
        layers = []
        for own in by_layer:
            layers.append(HANLayer(widths, own, self.options, backend))
            widths = widths | dict.fromkeys(layers[-1].into, hidden)
        self.layers: Sequence[HANLayer] = nn.ModuleList(layers)  # type: ignore[assignment]
        self.classifier = nn.Linear(hidden, classes) if classes else None

    @classmethod
    def from_graph(
        cls,
        graph: HeteroGraph,
        paths: Sequence[PathSpec] | Mapping[str, PathSpec],
        target: str | None = None,
        **options: Any,
    ) -> "HAN":
        """A model for these meta-paths of a graph, on the graph's device.

        The target defaults to the graph's labelled type, and its labels decide the classifier.
        """
        if isinstance(paths, str):
            raise TypeError(f"paths must be a list of meta-paths, got the string {paths!r}")
        if not isinstance(paths, Mapping):
            names = [path_name(graph, path) for path in paths]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"meta-path {repeated[0]!r} is given twice")
            paths = dict(zip(names, paths, strict=True))
        hops = {name: resolve(graph, path) for name, path in paths.items()}
        target = graph.labelled_type if target is None else target
        if target is not None and target in graph.y:
            options = {"classes": len(graph.class_names(target)), "multi_label": graph.y[target].dim() == 2} | options
        return cls(
            {kind: x.shape[1] for kind, x in graph.x.items()},
            {name: (own[0].source, own[-1].destination) for name, own in hops.items()},
            target,
            featureless=graph.num_nodes,
            spellings={name: spelling(own) for name, own in hops.items()},
            **options,
        ).to(graph.device)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], backend: str | None = None) -> "HAN":
        """An untrained model like the one whose `config` this is."""
        arguments = dict(config)
        if (version := arguments.pop("version", None)) != _CONFIG_VERSION:
            raise ValueError(f"this release reads HAN configs of version {_CONFIG_VERSION}, got version {version}")
        arguments |= {key: dict(arguments[key]) for key in ("paths", "featureless")}
        return cls(**arguments, backend=backend)

    @property
    def config(self) -> dict[str, Any]:
        """All that `from_config` needs, as plain JSON."""
        return {
            "version": _CONFIG_VERSION,
            "features": dict(self.features),
            # Lists, as parameters follow their order and a JSON writer may sort the keys of an object.
            "paths": [[name, list(ends)] for name, ends in self.paths.items()],
            "featureless": [[kind, count] for kind, count in self.featureless.items()],
            "spellings": dict(self.spellings),
            "target": self.target,
            "classes": self.classes,
            "multi_label": self.multi_label,
            **dataclasses.asdict(self.options),
        }

    def prepare(self, graph: HeteroGraph, instances: bool = False) -> tuple[dict[str, Features], dict[str, Adjacency]]:
        """The arguments (x, graph) for a whole graph, on its device. Make them once and reuse them."""
        adjacencies = {
            name: graph.metapath(path, self_loops=self.options.self_loops, instances=instances)
            for name, path in self.spellings.items()
        }
        dtype = self.layers[0].att_src.dtype
        return {kind: compact(graph.x[kind].to(dtype)) for kind in self.features if kind in graph.x}, adjacencies

    def forward(self, x: Inputs, graph: Graph, labels: Tensor | None = None, mean: bool = True) -> Tensor:
        """The logits [nodes, classes] of the target type or, with labels, `loss`: DDP watches only this method."""
        if labels is not None:
            return self.loss(x, graph, labels, mean)
        return self._classifier()(self.embed(x, graph)[self.target or ""])

    def loss(self, x: Inputs, graph: Graph, labels: Tensor, mean: bool = True) -> Tensor:
        """The cross-entropy of the labelled nodes' logits, without holding them.

        Args:
            labels: int64 [nodes] classes, or [nodes, classes] of 0 and 1. A node to leave out holds -1.
            mean: the mean over labelled nodes, or else their sum.
        """
        classifier = self._classifier()
        z = self.embed(x, graph)[self.target or ""]
        if is_bare_linear(classifier):
            return classifier_loss(z, classifier.weight, classifier.bias, labels, mean, self.backend)
        return logits_loss(classifier(z), labels, mean)

    def embed(self, x: Inputs, graph: Graph) -> dict[str, Tensor]:
        """The last layer's embeddings [nodes, heads * width], by type."""
        return list(self._run(x, graph))[-1].out

    def semantic_weights(self, x: Inputs, graph: Graph) -> list[dict[str, Tensor]]:
        """For each layer, the weight of each meta-path. The weights of those that end in one type sum to 1."""
        return [dict(zip(done.layer.paths, done.weights, strict=True)) for done in self._run(x, graph)]

    @torch.no_grad()
    def store_semantic_weights(self, x: Inputs, graph: Graph) -> None:
        """Switches to evaluation and keeps this graph's semantic weights until the next training step.

        A node's result then depends on its neighbourhood alone, and not on the rest of its batch or graph.
        """
        self.eval()
        for layer in self.layers:
            layer.semantic.forget()
        for done in self._run(x, graph):
            semantic = done.layer.semantic
            semantic.store({kind: done.weights[span] for kind, span in semantic.spans.items()})

    def explain(self, x: Inputs, graph: Graph) -> list[dict[str, PathScores]]:
        """For each layer, each meta-path's semantic weight and attention scores."""
        return [_path_scores(done.layer, done.x, done.adjacencies) for done in self._run(x, graph)]

    def inputs(self, x: Inputs, nodes: Mapping[str, Tensor] | None = None) -> dict[str, Features]:
        """The first layer's input: x, and the learned vectors of each featureless type that x leaves out.

        Those are of the ids in `nodes`, or of all nodes. The id -1 is a node unseen in training, whose vector is 0.
        """
        inputs = dict(x)
        for kind, vectors in zip(self.featureless, self.vectors, strict=True):
            if kind not in x and (nodes is None or kind in nodes):
                inputs[kind] = vectors(None if nodes is None else nodes[kind])
        return inputs

    def _run(self, x: Inputs, graph: Graph) -> Iterator["_Pass"]:
        blocks = self._blocks(graph)
        if not isinstance(x, Mapping):
            raise TypeError(f"x must be a dict of features by node type, got {type(x).__name__}")
        x = self.inputs(x, blocks[0].nodes if blocks else None)
        for nth, layer in enumerate(self.layers):
            adjacencies: Any = blocks[nth].adjacencies if blocks else graph
            if blocks and nth:  # a type that no path ends in still has the first block's rows
                x = {kind: _first(x[kind], len(ids)) for kind, ids in blocks[nth].nodes.items() if kind in x}
            out, weights = layer(x, adjacencies)
            yield _Pass(layer, x, adjacencies, out, weights)
            x = {**x, **out}

    def _blocks(self, graph: Graph) -> Sequence[Block]:
        """The sampled blocks, or none for a whole graph."""
        if isinstance(graph, Mapping):
            return ()
        if not isinstance(graph, Sequence) or not all(hasattr(block, "adjacencies") for block in graph):
            came = type(graph).__name__
            raise TypeError(f"graph must be a dict of adjacencies (see HAN.prepare) or sampled blocks, got {came}")
        if len(graph) != len(self.layers):
            raise ValueError(f"graph must hold a block for each of the {len(self.layers)} layers, got {len(graph)}")
        return graph

    def _classifier(self) -> nn.Linear:
        if self.classifier is None:
            raise ValueError("this HAN has no classifier (classes=0); call embed")
        return self.classifier


class _Pass(NamedTuple):
    layer: HANLayer
    x: Inputs
    adjacencies: Mapping[str, Adjacency]
    out: dict[str, Tensor]
    weights: Tensor


def _first(x: Features, count: int) -> Features:
    if x.shape[0] == count:
        return x
    return as_features(x)[:count]


def _path_scores(layer: HANLayer, x: Inputs, adjacencies: Mapping[str, Adjacency]) -> dict[str, PathScores]:
    projected = {kind: layer.project(kind, x[kind]) for kind in layer.touching}
    found: dict[str, PathScores] = {}
    for kind, names in layer.into.items():
        scores, messages = [], []
        for name in names:
            h, s_src, _ = projected[layer.paths[name][0]][name]
            scores.append((s_src, projected[kind][name].s_dst[: adjacencies[name].num_dst]))
            messages.append(layer.attend(adjacencies[name], h, *scores[-1]))
        weights = layer.semantic.weights(kind, torch.stack(messages))
        found |= {name: PathScores(weight, *own) for name, weight, own in zip(names, weights, scores, strict=True)}
    return found


def _paths_by_layer(
    paths: Mapping[str, tuple[str, str]], target: str | None, layers: int
) -> list[dict[str, tuple[str, str]]]:
    """The paths of each layer: only those whose result reaches the target, so that every parameter is used."""
    if not paths:
        raise ValueError("HAN needs at least one meta-path, got none")
    wanted = {destination for _, destination in paths.values()}
    if target is not None:
        if target not in wanted:
            raise ValueError(f"no meta-path ends in the target type {target!r}; they end in {sorted(wanted)}")
        wanted = {target}
    by_layer: list[dict[str, tuple[str, str]]] = []
    for _ in range(layers):
        by_layer.insert(0, {name: ends for name, ends in paths.items() if ends[1] in wanted})
        wanted = wanted | {source for source, _ in by_layer[0].values()}
    for name, (_, destination) in paths.items():
        if name not in by_layer[0]:
            raise ValueError(
                f"meta-path {name!r} ends in {destination!r} and does not reach the target type {target!r} "
                f"in {layers} layer(s)"
            )
    return by_layer
