"""Which content items each node type has, and what was fitted to make them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hetkern.content.averages import neighbour_mean, spread
from hetkern.content.deepwalk import deepwalk
from hetkern.content.features import FeatureMap
from hetkern.graph.hetero import HeteroGraph
from hetkern.sampling.walks import WalkGraph


@dataclass
class ContentRecipe:
    """The paper's content, for any schema. A node's items are, in order:

    1. its walk vector;
    2. its features, if its type has any;
    3. for each adjacent type, the mean over its neighbours of their features or, failing those, their walk vectors.

    Attributes:
        walks: each type's walk vectors, [nodes, dim]. Zeros stand for a node that no walk has met.
        features: the map of each type that has features.
        adjacent: for each type, the types that it has a relation with.
    """

    walks: dict[str, Tensor]
    features: dict[str, FeatureMap]
    adjacent: dict[str, list[str]]

    @classmethod
    def fit(
        cls, graph: HeteroGraph, walker: WalkGraph, dim: int = 128, walks: int | None = None, seed: int = 0
    ) -> "ContentRecipe":
        """Trains DeepWalk, with so many `walks` a node, on the walker's device. Labels play no part."""
        features = {kind: FeatureMap.fit(x, dim) for kind, x in graph.x.items()}
        vectors, linked = deepwalk(walker, dim, walks=walks, seed=seed), walker.degrees()[:, None] > 0
        count = linked.sum().clamp(min=1)
        vectors.sub_(vectors.sum(0) / count).mul_(linked)
        vectors *= (count * dim).sqrt() / vectors.norm(dim=1).norm().clamp(min=1e-12)
        joined = {pair for source, _, end in graph.edges for pair in ((source, end), (end, source))}
        adjacent = {kind: [other for other in walker.types if (kind, other) in joined] for kind in walker.types}
        return cls(_by_type(walker, vectors.cpu()), features, adjacent)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], adjacent: dict[str, list[str]]) -> "ContentRecipe":
        """The reverse of `tensors`."""
        mapped = [kind for kind in adjacent if f"weight.{kind}" in tensors]
        features = {kind: FeatureMap(tensors[f"weight.{kind}"], tensors[f"bias.{kind}"]) for kind in mapped}
        return cls({kind: tensors[f"walks.{kind}"] for kind in adjacent}, features, adjacent)

    def tensors(self) -> dict[str, Tensor]:
        """All that was fitted, by name."""
        maps = {f"{name}.{kind}": x for kind, fitted in self.features.items() for name, x in fitted._asdict().items()}
        return maps | {f"walks.{kind}": vectors for kind, vectors in self.walks.items()}

    @property
    def widths(self) -> dict[str, list[int]]:
        """The widths of each type's items, as `hetkern.nn.HetGNN` takes them."""
        own = {kind: [vectors.shape[1]] for kind, vectors in self.walks.items()}
        for kind, fitted in self.features.items():
            own[kind].append(len(fitted.bias))
        return {kind: own[kind] + [own[other][-1] for other in others] for kind, others in self.adjacent.items()}

    def items(
        self, graph: HeteroGraph, walker: WalkGraph, device: torch.device | str = "cpu"
    ) -> dict[str, list[Tensor]]:
        """Every node's items, on `device`. A node with no walk vector takes the mean of its neighbours'."""
        vectors = torch.cat([self.walks[kind].to(device) for kind in walker.types])
        own = {kind: [x] for kind, x in _by_type(walker, spread(walker, vectors, vectors.any(1))).items()}
        for kind, fitted in self.features.items():
            if kind not in graph.x and graph.num_nodes[kind]:
                raise ValueError(f"the node type {kind!r} had features in training, but has none in this graph")
            try:
                own[kind].append(fitted(graph.x.get(kind, fitted.weight.T[:0])).to(device))
            except ValueError as error:
                raise ValueError(f"node type {kind!r}: {error}") from None
        return {
            kind: own[kind] + [neighbour_mean(walker, own[other][-1], other, kind) for other in others]
            for kind, others in self.adjacent.items()
        }


def _by_type(walker: WalkGraph, rows: Tensor) -> dict[str, Tensor]:
    return dict(zip(walker.types, rows.split(list(walker.num_nodes.values())), strict=True))
