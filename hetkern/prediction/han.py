"""A HAN run on a graph."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.sparse_features import Features
from hetkern.nn.han import HAN
from hetkern.prediction.applied import Applied, Part
from hetkern.sampling.features import Fetcher
from hetkern.training.han.inference import check_inputs, han_from_run, infer, relations_for
from hetkern.training.matching import known_rows, why_unmatched


class AppliedHAN(Applied):
    def embed(self, kinds: Sequence[str]) -> dict[str, Tensor]:
        embeddings = self._infer(self._model)
        return {kind: embeddings[kind].cpu() for kind in kinds}

    def explain(self, kind: str, row: int) -> tuple[Tensor, list[Part]]:
        """Runs the last layer on this node's neighbours alone, however large the meta-paths are."""
        model, layer = self._model, self._model.layers[-1]
        graph, node = relations_for(model, self.graph, self.device), torch.tensor([row], device=self.device)
        own, messages, seen = layer.project(kind, self._last_inputs(kind, node)), [], {}
        for name in layer.into[kind]:
            source, path, s_dst = layer.paths[name][0], model.spellings[name], own[name].s_dst
            whole = graph.metapath(path, model.options.self_loops, instances=self.run.config["instances"], rows=node)
            neighbours, slots = whole.neighbours([0])[0].unique(return_inverse=True)
            adjacency = Adjacency.from_csr(slots.new_tensor([0, len(slots)]), slots, (len(neighbours), 1))
            h, s_src, _ = layer.project(source, self._last_inputs(source, neighbours))[name]
            messages.append(layer.attend(adjacency, h, s_src, s_dst))
            by_edge = adjacency.attention_weights([0], s_src, s_dst, model.options.negative_slope)[0].mean(1).cpu()
            shares = torch.zeros(len(neighbours)).index_add_(0, slots.cpu(), by_edge)
            shares, order = shares.sort(descending=True, stable=True)
            seen[name] = source, neighbours.cpu()[order], shares
        stacked = torch.stack(messages)
        weights = layer.semantic.weights(kind, stacked)
        parts = [Part(name, float(weight), *seen[name]) for name, weight in zip(seen, weights, strict=True)]
        return layer.semantic.combine(kind, stacked, weights).cpu(), parts

    @cached_property
    def _model(self) -> HAN:
        model = han_from_run(self.run).to(self.device)
        check_inputs(model, self.graph)
        return model

    @cached_property
    def _known(self) -> dict[str, Tensor]:
        return {kind: known_rows(self.run.nodes, self.graph, kind) for kind in self._model.featureless}

    @cached_property
    def _below_last_layer(self) -> dict[str, Tensor]:
        if len(self._model.layers) == 1:
            return {}
        lower = han_from_run(self.run).to(self.device)
        lower.layers = lower.layers[:-1]
        return self._infer(lower)

    def _last_inputs(self, kind: str, rows: Tensor) -> Features:
        if kind in self._below_last_layer:
            return self._below_last_layer[kind][rows]
        if kind in self._known:
            return self._model.inputs({}, {kind: self._known[kind].to(self.device)[rows]})[kind]
        return Fetcher(self.device).start(self.graph.x[kind], rows)()

    def _infer(self, model: HAN) -> dict[str, Tensor]:
        options = {"instances": self.run.config["instances"], "known": self._known, **self._sampling()}
        return infer(model, self.graph, report=self.report, **options).embeddings

    def _sampling(self) -> dict[str, Any]:
        """A run that was scored on sampled neighbours draws them again on its own nodes, in their own order.

        Any other graph gets exact inference, because a sample depends on how the nodes are numbered.
        """
        trained, graph = self.run.nodes, self.graph
        if self.run.metrics["training"].get("inference") != "sampled" or graph.num_nodes != trained.num_nodes:
            return {}
        for kind, count in graph.num_nodes.items():
            if why_unmatched(trained, graph, kind) or not known_rows(trained, graph, kind).equal(torch.arange(count)):
                return {}
        return {"fanout": max(self.run.config["fanout"]), "seed": self.run.settings["seed"]}
