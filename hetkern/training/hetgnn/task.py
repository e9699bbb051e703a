"""HetGNN for the training loop."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hetkern.backend import choose
from hetkern.content import ContentRecipe
from hetkern.data.academic import Tasks
from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.indexing import whole_number
from hetkern.nn.hetgnn import ByType
from hetkern.nn.hetgnn_loss import skipgram_loss
from hetkern.ops.checks import check_probability
from hetkern.sampling import HetGNNBatch, HetGNNLoader, NeighbourTable, SkipGramLoader, WalkGraph, restart_neighbours
from hetkern.sampling.restart import MAX_VISITS
from hetkern.training.hetgnn.academic import academic_scores, side_by_side, with_test_period
from hetkern.training.hetgnn.inference import embed_nodes
from hetkern.training.hetgnn.links import held_out_key, link_metrics, split_edges
from hetkern.training.hetgnn.logistic import fit_logistic
from hetkern.training.hetgnn.stored import OWN_CONTENT, Network
from hetkern.training.labels import choose_labels, validation_scores, validation_sums
from hetkern.training.metrics import classifier_scores, embedding_scores, losses
from hetkern.training.task import Outcome, Task
from hetkern.training.world import World

_FEWEST_STEPS = 10
# The authors' 200 triples for each pair of types, but no more in all than five types would have.
_TRIPLES_A_PAIR, _TRIPLES_A_STEP = 200, 5000


@dataclass(frozen=True)
class HetGNNOptions:
    """What decides a HetGNN run, beside the loop's settings.

    Attributes:
        loss: "walks" is the paper's skip-gram loss, after which a classifier is fitted to the embeddings.
            "labels" trains the encoder and the classifier together.
        target, split: the node type to classify and its sets; by default the labelled type and the first split.
        dim, dropout: of `hetkern.nn.HetGNN`.
        batch_size: on one rank; by default up to 200 triples for each pair of types, or 1,024 labelled nodes.
        steps: in an epoch of the "walks" loss; by default enough for a triple a node, and at least 10.
        neighbours: the most of each type; by default 10, and 3 of a rare type.
        walks: DeepWalk's from each node.
        hold_out: relations of which a tenth is kept out of training, to score link prediction.
    """

    loss: Literal["walks", "labels"] = "walks"
    target: str | None = None
    split: str | None = None
    dim: int = 128
    dropout: float = 0.0
    batch_size: int | None = None
    steps: int | None = None
    neighbours: int | None = None
    walks: int | None = None
    hold_out: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.loss not in ("walks", "labels"):
            raise ValueError(f"loss must be 'walks' or 'labels', got {self.loss!r}")
        if self.loss == "labels" and self.steps is not None:
            raise ValueError("steps is for the loss 'walks'; an epoch of 'labels' is one pass over the training nodes")
        if whole_number("dim", self.dim, 2, 4096) % 2:
            raise ValueError(f"dim must be even, got {self.dim}")
        check_probability("dropout", self.dropout)
        for name, most in {"batch_size": 1 << 24, "steps": 1 << 30, "neighbours": 1000, "walks": 1000}.items():
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1, most)


class HetGNNTask(Task):
    """Makes the content and samples the neighbours once, then trains on mini-batches.

    Args:
        host_features: keeps the content in host memory. That is also done where it would fill a quarter of the GPU.
        academic: the paper's evaluation lists, if the graph is its academic one.
    """

    name = "hetgnn"

    def __init__(
        self,
        graph: HeteroGraph,
        world: World,
        options: HetGNNOptions = HetGNNOptions(),
        seed: int = 0,
        *,
        host_features: bool = False,
        academic: Tasks | None = None,
    ) -> None:
        self.world, self.options, self.seed, self.academic = world, options, seed, academic
        self.graph, self.held_out = split_edges(graph, options.hold_out, seed)
        supervised = options.loss == "labels"
        if supervised and not graph.y:
            raise ValueError("the loss 'labels' needs labels, but the graph has none; 'walks' needs none")
        has_labels = graph.labelled_type and graph.labelled(graph.labelled_type).any()
        labelled = supervised or has_labels or options.target or options.split
        self.labels = choose_labels(graph, options.target, options.split) if labelled else None
        walker = WalkGraph(self.graph, world.device)
        # The paper's 100 visits serve its three types; a ranking needs a few for each neighbour that is kept.
        visits = min(max(100, 3 * (options.neighbours or 10) * len(walker.reachable)), MAX_VISITS)
        sampling: dict[str, Any] = {"visits": visits, "restart": 0.5, "seed": seed}
        self.table = NeighbourTable(walker, restart_neighbours(walker, k=options.neighbours, **sampling))
        self.recipe = ContentRecipe.fit(self.graph, walker, options.dim, options.walks, seed)
        for vectors in self.recipe.walks.values() if world.size > 1 else ():
            torch.distributed.broadcast(vectors, 0)  # ranks on unlike machines round differently
        self.home = torch.device("cpu") if host_features or self._crowds_device() else world.device
        self.content = self.recipe.items(self.graph, walker, self.home)
        self.config = dataclasses.asdict(options) | {
            "target": self.labels and self.labels.target,
            "split": self.labels and self.labels.split_name,
            "classes": self.labels and len(graph.class_names(self.labels.target)),
            "deepwalk_device": world.device.type,  # a resumed run trains DeepWalk again, to the same vectors
            "widths": self.recipe.widths,
            "adjacent": self.recipe.adjacent,
            "neighbours": sampling | {"k": {kind: found.shape[1] for kind, found in self.table.neighbours.items()}},
        }
        self.model: Network = Network(self.config).to(world.device)
        self.static = world.device.type == "cuda"
        self.taught = self.labels.to(world.device) if self.labels and supervised else None
        if self.model.classifier and not supervised:
            self.model.classifier.requires_grad_(False)
        self.loader = self._loader()
        self.facts = self._facts()

    def batches(self, epoch: int, start: int) -> Iterable[HetGNNBatch]:
        self.loader.set_epoch(epoch, start)
        return self.loader

    def size(self, batch: HetGNNBatch) -> int:
        return sum(len(rows) for rows in batch.centres.values()) if batch.triples is None else batch.triples.shape[1]

    def loss(self, batch: HetGNNBatch) -> Tensor:
        embeddings = self.model.encoder(batch.content, batch.neighbours, batch.centres, check=False)
        if batch.triples is not None:
            return skipgram_loss(embeddings, batch.triples)
        assert self.taught and self.model.classifier and batch.seeds
        ids, logits = batch.seeds[self.taught.target], self.model.classifier(embeddings[self.taught.target])
        return losses(logits, self.taught.y[ids]).sum() / max(len(ids), 1)

    def validate(self) -> dict[str, Tensor]:
        if not (self.taught and self.model.classifier and len(self.taught.split.val)):
            return {}
        kind, ids = self.taught.target, self.taught.split.val.tensor_split(self.world.size)[self.world.rank]
        embeddings = embed_nodes(self.model.encoder, self.content, self.table, {kind: ids})[0][kind]
        sums = validation_sums(self.model.classifier(embeddings.to(self.world.device)), self.taught.y[ids])
        return validation_scores(self.world.sum(sums))

    def finish(self) -> Outcome:
        if self.world.rank:
            return Outcome({}, {})
        embeddings, weights = embed_nodes(self.model.encoder, self.content, self.table)
        walks = {kind: items[0] for kind, items in self.content.items()}
        metrics, baseline = self._scores(embeddings, self.model.classifier), self._scores(walks)
        if self.labels and len(test := self.labels.split.test):
            metrics |= embedding_scores(embeddings[self.labels.target][test], self.labels.y[test], self.seed)
        if baseline:
            metrics["walk_vectors"] = baseline
        if self.academic:
            metrics["academic"] = self._academic_scores(self.academic, embeddings, walks)
        parts = OWN_CONTENT, *self.model.encoder.types
        means = {kind: own.mean(0).tolist() for kind, own in weights.items() if len(own)}
        metrics["type_weights"] = {kind: dict(zip(parts, own, strict=True)) for kind, own in means.items()}
        held = {held_out_key(relation): own.test for relation, own in self.held_out.items() if self.options.hold_out}
        return Outcome(metrics, embeddings, self.recipe.tensors() | held)

    def _crowds_device(self) -> bool:
        if self.world.device.type != "cuda":
            return False
        floats = sum(self.graph.num_nodes[kind] * sum(widths) for kind, widths in self.recipe.widths.items())
        return 4 * floats > torch.cuda.get_device_properties(self.world.device).total_memory / 4

    def _loader(self) -> HetGNNLoader | SkipGramLoader:
        options, world = self.options, self.world
        common: Any = {"seed": self.seed, "rank": world.rank, "world_size": world.size, "static": self.static}
        if self.taught:
            seeds = {self.taught.target: self.taught.split.train}
            return HetGNNLoader(self.table, self.content, seeds, options.batch_size or 1024, **common)
        triples = min(_TRIPLES_A_PAIR, -(-_TRIPLES_A_STEP // max(len(self.table.walker.reachable), 1) ** 2))
        loader = SkipGramLoader(self.table, self.content, options.batch_size or triples, options.steps, **common)
        loader.steps = options.steps or max(loader.steps, _FEWEST_STEPS)
        return loader

    def _facts(self) -> dict[str, str]:
        counts = ", ".join(f"{kind} {len(items)}" for kind, items in self.content.items())
        facts = {
            "backend": choose(None, self.world.device),
            "content items": f"{counts}, in {'host' if self.home.type == 'cpu' else 'GPU'} memory",
            "loss": f"{self.options.loss}, {len(self.loader):,} step(s) an epoch",
        }
        if self.labels:
            facts["target"] = self.labels.describe()
        if held := [f"{own.test.shape[1]:,} edges of {'/'.join(name)}" for name, own in self.held_out.items()]:
            facts["held out"] = ", ".join(held)
        return facts

    def _scores(self, embeddings: ByType, classifier: nn.Linear | None = None) -> dict[str, Any]:
        """Of classification and of held-out links. A `classifier` that was not trained is fitted here, in place."""
        scores: dict[str, Any] = {}
        if self.labels:
            x, y, device = embeddings[self.labels.target], self.labels.y, self.world.device
            train, val, test = ((x[ids].to(device), y[ids].to(device)) for ids in self.labels.split)
            if classifier is None:
                classifier = nn.Linear(x.shape[1], self.config["classes"], device=device).requires_grad_(False)
            if not classifier.weight.requires_grad:
                classifier.weight[:], classifier.bias[:] = fit_logistic(train, classifier.out_features, val)
            sets = {"val": val, "test": test}
            scores = {name: classifier_scores(classifier(x), y) for name, (x, y) in sets.items() if len(y)}
        return scores | ({"links": link_metrics(embeddings, self.held_out, self.seed)} if self.held_out else {})

    def _academic_scores(self, tasks: Tasks, embeddings: ByType, walks: ByType) -> dict[str, Any]:
        graph = with_test_period(self.graph, tasks)
        walker = WalkGraph(graph, self.world.device)
        content = self.recipe.items(graph, walker, self.home)
        table = NeighbourTable(walker, restart_neighbours(walker, **self.config["neighbours"]))
        later = embed_nodes(self.model.encoder, content, table)[0]
        methods = {"hetgnn": (embeddings, later["author"]), "walk_vectors": (walks, content["author"][0])}
        return side_by_side({name: academic_scores(self.graph, tasks, *x, self.seed) for name, x in methods.items()})
