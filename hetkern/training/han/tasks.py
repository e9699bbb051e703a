"""The three ways to train HAN: on the whole graph, on a share of it for each rank, and on sampled batches."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hetkern.backend import choose, why_unusable
from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.memory import available_bytes
from hetkern.graph.path import default_metapaths
from hetkern.graph.sparse_features import Features, compact
from hetkern.nn.han import HAN
from hetkern.nn.han_options import HANOptions
from hetkern.ops.classifier_loss import classifier_loss
from hetkern.sampling.features import Fetcher
from hetkern.sampling.han import HANBatch, HANLoader
from hetkern.sampling.metapath import MetapathSampler
from hetkern.training.han.inference import finish_share, ids_of, infer, relations_for
from hetkern.training.han.memory import check_step_fits, check_weights_fit
from hetkern.training.han.pieces import Embedded, Piece, embed_share
from hetkern.training.han.plan import Plan
from hetkern.training.labels import choose_labels, validation_scores, validation_sums
from hetkern.training.metrics import classifier_scores, embedding_scores
from hetkern.training.task import Outcome, Task
from hetkern.training.world import World

BATCH_SIZE = 4096


def han_task(graph: HeteroGraph, world: World, plan: Plan | None = None) -> "HANTask":
    """The task that a plan and the number of ranks call for. Weights and samples follow torch's seed."""
    plan = plan or Plan()
    return (Sampled if plan.fanout else WholeGraph if world.size == 1 else SplitGraph)(graph, world, plan)


class HANTask(Task):
    """The model, the labels and the final scores."""

    name = "han"
    model: HAN

    def __init__(self, graph: HeteroGraph, world: World, plan: Plan) -> None:
        if plan.backend and (reason := why_unusable(plan.backend)):
            raise ValueError(f"backend {plan.backend!r} cannot run here: {reason}")
        self.graph, self.world, self.plan, self.seed = graph, world, plan, torch.initial_seed()
        self.labels = choose_labels(graph, plan.target, plan.split).to(world.device)
        self.target, self.backend = self.labels.target, choose(plan.backend, world.device)
        paths = plan.metapaths or default_metapaths(graph, self.target)
        if not paths:
            raise ValueError(f"type {self.target!r} has no edges, so it has no meta-paths")
        options = HANOptions(**plan.options)
        if not plan.fanout:
            check_step_fits(graph, paths, options, world)
        check_weights_fit(graph, paths, self.target, options, world)
        self.model = HAN.from_graph(graph, paths, self.target, backend=plan.backend, **plan.options).to(world.device)
        self.classifier: torch.nn.Linear = self.model.classifier  # type: ignore[assignment]
        self.config = {"model": self.model.config, "split": self.labels.split_name, "instances": plan.instances}
        self.facts = {"backend": self.backend, "target": self.labels.describe()}

    def validate(self) -> dict[str, Tensor]:
        if not len(self.labels.split.val):
            return {}
        first, *rest = (validation_sums(self.classifier(z), y) for z, y in self._validation_batches())
        return validation_scores(self.world.sum(sum(rest, first)))

    def finish(self) -> Outcome:
        embeddings, weights = self._embed_all()
        z, (_, y, _, split) = embeddings[self.target], self.labels
        scored = {name: ids for name, ids in (("val", split.val), ("test", split.test)) if len(ids)}
        metrics: dict[str, Any] = {k: classifier_scores(self.classifier(z[ids]), y[ids]) for k, ids in scored.items()}
        if "test" in scored and self.world.rank == 0:
            metrics |= embedding_scores(z[split.test], y[split.test], self.seed)
        metrics["semantic_weights"] = {name: float(weight) for name, weight in weights[-1].items()}
        return Outcome(metrics, embeddings)

    @abstractmethod
    def _validation_batches(self) -> Iterable[tuple[Tensor, Tensor]]:
        """The embeddings and labels of this rank's validation nodes."""

    @abstractmethod
    def _embed_all(self) -> Embedded:
        """Embeds every node, and stores the semantic weights in the model."""

    def _features(self, kind: str) -> Features:
        """Of this rank's share of the nodes, on its device."""
        x, device = self.graph.x[kind], self.world.device
        if self.world.size == 1:
            return compact(x.to(device).float())
        return compact(Fetcher(device).start(x, ids_of(self.world.share(x.shape[0]), x.device))())

    def _name_paths(self, edges: Iterable[int]) -> None:
        counted = zip(self.model.paths, edges, strict=True)
        self.facts["meta-paths"] = ", ".join(f"{name} ({count:,} edges)" for name, count in counted)


class WholeGraph(HANTask):
    def __init__(self, graph: HeteroGraph, world: World, plan: Plan) -> None:
        super().__init__(graph, world, plan)
        _, self.adjacencies = self.model.prepare(relations_for(self.model, graph, world.device), plan.instances)
        self.x = {kind: self._features(kind) for kind in self.model.features}
        self._train_y, self._val_y = self.labels.only(self.labels.split.train), self.labels.y[self.labels.split.val]
        self.static = self.backend != "torch"
        self.static_validation = self.static and len(self._val_y) > 0
        self._name_paths(adjacency.num_edges for adjacency in self.adjacencies.values())

    def loss(self, batch: Any) -> Tensor:
        return self.model.loss(self.x, self.adjacencies, self._train_y)

    def _validation_batches(self) -> Iterable[tuple[Tensor, Tensor]]:
        yield (
            self.model.embed(self.x, self.adjacencies)[self.target].index_select(0, self.labels.split.val),
            self._val_y,
        )

    def _embed_all(self) -> Embedded:
        arguments = self.x, self.adjacencies
        self.model.store_semantic_weights(*arguments)
        return Embedded(self.model.embed(*arguments), self.model.semantic_weights(*arguments))


class SplitGraph(HANTask):
    """Each rank holds the features of its share of the nodes and the meta-path edges into them."""

    def __init__(self, graph: HeteroGraph, world: World, plan: Plan) -> None:
        super().__init__(graph, world, plan)
        model, relations = self.model, relations_for(self.model, graph, world.device)
        self._own = {kind: ids_of(world.share(count), world.device) for kind, count in graph.num_nodes.items()}
        self._x = {kind: self._features(kind) for kind in model.features}
        self._pieces = {}
        for name, path in model.spellings.items():
            rows = self._own[model.paths[name][1]]
            adjacency = relations.metapath(path, model.options.self_loops, instances=plan.instances, rows=rows)
            self._pieces[name] = [Piece(adjacency)]
        own, (train, val, _) = self._own[self.target], self.labels.split
        self._train_y, self._train_count = self.labels.only(train)[own], int(torch.isin(own, train).sum())
        self._val_rows = torch.isin(own, val).nonzero().flatten()
        self._val_y = self.labels.y[own[self._val_rows]]
        self._name_paths(world.tally(*(piece.adjacency.num_edges for (piece,) in self._pieces.values())))

    def size(self, batch: Any) -> int:
        return self._train_count

    def loss(self, batch: Any) -> Tensor:
        z = self._embed_share().embeddings[self.target]
        return classifier_loss(z, self.classifier.weight, self.classifier.bias, self._train_y, True, self.plan.backend)

    def _validation_batches(self) -> Iterable[tuple[Tensor, Tensor]]:
        yield self._embed_share().embeddings[self.target][self._val_rows], self._val_y

    def _embed_all(self) -> Embedded:
        return finish_share(self.model, self._embed_share(), self.graph.num_nodes, self.world)

    def _embed_share(self) -> Embedded:
        x = {kind: [rows] for kind, rows in self.model.inputs(self._x, self._own).items()}
        return embed_share(self.model, x, self._pieces, self.graph.num_nodes, self.world)


class Sampled(HANTask):
    """Training and validation take the semantic mean over each batch. Validation sees one sample throughout."""

    def __init__(self, graph: HeteroGraph, world: World, plan: Plan) -> None:
        super().__init__(graph, world, plan)
        model, layers = self.model, self.model.options.layers
        if len(plan.fanout) not in (1, layers):
            raise ValueError(f"give --fanout once, or once for each of the {layers} layers; got {list(plan.fanout)}")
        fanout = list(plan.fanout) * (layers // len(plan.fanout))
        batch_size = BATCH_SIZE if plan.batch_size is None else plan.batch_size
        relations = relations_for(model, graph, world.device)
        sampler = MetapathSampler(relations, model.spellings, fanout, model.options.self_loops)
        x = _placed({kind: graph.x[kind] for kind in model.features}, world.device)
        common: dict[str, Any] = {"seed": self.seed, "rank": world.rank, "world_size": world.size}
        # Padding batches to one shape pays only where their steps are then replayed from a CUDA graph.
        fixed = layers == 1 and all(own.is_cuda and not own.is_sparse_csr for own in x.values())
        self.static = common["static"] = fixed and self.backend in ("triton", "cuda") and world.size == 1
        self.loader = HANLoader(sampler, {self.target: self.labels.split.train}, batch_size, x, **common)
        self._val_loader = HANLoader(sampler, {self.target: self.labels.split.val}, batch_size, x, **common)
        self.config |= {"fanout": fanout, "batch_size": batch_size}
        self.facts["meta-paths"] = ", ".join(model.paths)
        self.facts["sampling"] = f"fan-out {', '.join(map(str, fanout))}, batches of {batch_size:,}"
        self.facts["inference"] = plan.inference

    def batches(self, epoch: int, start: int) -> HANLoader:
        self.loader.set_epoch(epoch, start)
        return self.loader

    def size(self, batch: HANBatch) -> int:
        return len(batch.seeds[self.target])

    def loss(self, batch: HANBatch) -> Tensor:
        return self.model.loss(batch.x, batch.blocks, self.labels.y[batch.seeds[self.target]])

    def _validation_batches(self) -> Iterable[tuple[Tensor, Tensor]]:
        self._val_loader.set_epoch(0)
        for batch in self._val_loader:
            yield self.model.embed(batch.x, batch.blocks)[self.target], self.labels.y[batch.seeds[self.target]]

    def _embed_all(self) -> Embedded:
        fanout = max(self.config["fanout"]) if self.plan.inference == "sampled" else None
        return infer(self.model, self.graph, fanout=fanout, seed=self.seed, world=self.world, report=self.report)


def _placed(x: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """On the GPU if they leave most of it free, and otherwise where they are, to be fetched batch by batch."""
    nbytes = sum(3 * own.values().nbytes if own.is_sparse_csr else own.nbytes for own in x.values())
    if device.type == "cpu" or nbytes > available_bytes(device) // 3:
        return x
    return {kind: own.to(device) for kind, own in x.items()}
