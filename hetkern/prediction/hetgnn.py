"""A HetGNN run on a graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hetkern.prediction.applied import Applied, Part
from hetkern.training.hetgnn.stored import OWN_CONTENT, embed_graph


class AppliedHetGNN(Applied):
    def embed(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        nodes = {kind: torch.arange(self.graph.num_nodes[kind]) for kind in kinds}
        return embed_graph(self.run, self.graph, nodes, self.device).embeddings

    def explain(self, kind: str, row: int) -> tuple[Tensor, list[Part]]:
        found = embed_graph(self.run, self.graph, {kind: [row]}, self.device)
        own, *weights = found.type_weights[kind][0].tolist()
        parts = [Part(OWN_CONTENT, own, kind, torch.empty(0, dtype=torch.int64), None)]
        for other, weight in zip(found.types, weights, strict=True):
            rows = found.neighbours[kind][other][0].long()
            parts.append(Part(other, weight, other, rows[rows >= 0], None))
        return found.embeddings[kind], parts
