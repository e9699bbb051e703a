"""HetGNN: a whole training step beside the plain nn.LSTM version, DeepWalk, inference, and accuracy on real graphs."""

import functools
import statistics

import pytest
import torch

import hetkern
from bench.conftest import LINES
from bench.support import ON_GPU, WORLD, data_path, replayed, training_step
from hetkern.cli.train_hetgnn import DEFAULT_EPOCHS
from hetkern.content import deepwalk
from hetkern.data import synthetic
from hetkern.data.academic import read_tasks
from hetkern.training.adam import Adam
from hetkern.training.capture import Captured
from hetkern.training.hetgnn import HetGNNOptions, HetGNNTask, embed_nodes
from hetkern.training.loop import Trainer
from hetkern.training.task import Settings
from tests.nn.hetgnn_reference import PlainHetGNN, plain_skipgram_loss

SEEDS = range(2 if ON_GPU else 1)
GRAPHS = {
    "built-in": synthetic.academic,
    "academic": lambda: hetkern.load(data_path("hetgnn-academic")),
    "dblp": lambda: hetkern.load(data_path("dblp.npz")),
    "mag-like": lambda: synthetic.mag_like(0.1 if ON_GPU else 0.02),
}


@functools.lru_cache(maxsize=1)
def task_on(name):
    return HetGNNTask(GRAPHS[name](), WORLD, HetGNNOptions(walks=1))


def adam_step(model, loss):
    return training_step(loss, Adam(model.parameters(), 0.001))


def plain_step(task, ragged):
    """On a batch that is made already, with each distinct centre and node once.

    Without `ragged`, padding counts as a neighbour. That is another model, but cuDNN's and oneDNN's fastest case.
    """
    model, loader = PlainHetGNN(task.model.encoder, ragged).train(), task.loader
    loader.static, static = False, loader.static
    batch, loader.static = loader.batch(0, 0), static
    neighbours = batch.neighbours
    if not ragged:
        neighbours = {c: {t: _filled(x, len(batch.nodes[t])) for t, x in own.items()} for c, own in neighbours.items()}

    def loss():
        embeddings = model(batch.content, neighbours, batch.centres)[0]
        return plain_skipgram_loss(torch.cat(list(embeddings.values())), batch.triples)

    return adam_step(model, loss)


def _filled(table, nodes):
    return torch.where(table < 0, torch.randint_like(table, nodes), table)


@pytest.mark.parametrize("name", GRAPHS)
def test_training_step(race, name):
    task, target = task_on(name), 5 if ON_GPU else 2
    step, batch = adam_step(task.model, task.loss), task.loader.batch(0, 0)
    captured = Captured(step, WORLD.device, warmup=1)
    ours = {"hetkern": lambda: captured(batch), "hetkern with its loader": lambda: captured(task.loader.batch(0, 0))}
    if ON_GPU:
        ours["hetkern, no CUDA graph"] = lambda: step(batch)
        captured(batch)
    plain = {"nn.LSTM": plain_step(task, True), "nn.LSTM, padding not masked": plain_step(task, False)}
    faster = dict.fromkeys(plain, target)
    if ON_GPU:
        plain["the same, CUDA graph"], faster["the same, CUDA graph"] = replayed(plain_step(task, False)), 1
    race(ours | plain, faster)


def test_deepwalk_and_inference_on_the_academic_graph(race):
    task = task_on("academic")
    race({"embedding every node": lambda: embed_nodes(task.model.encoder, task.content, task.table)}, seconds=0.05)
    race({"DeepWalk": lambda: deepwalk(task.table.walker)}, within_ms=3000 if ON_GPU else 30_000, seconds=0.05)


def mean_metrics(graph, options, academic=None):
    """Trains as the command does, and returns each metric's mean over the seeds."""
    runs = []
    for seed in SEEDS:
        torch.manual_seed(seed)
        task = HetGNNTask(graph, WORLD, options, seed, academic=academic)
        Trainer(task, Settings(DEFAULT_EPOCHS[options.loss], 0.001, 0.001, patience=20), WORLD).fit()
        with torch.no_grad():
            runs.append(task.finish().metrics)

    def mean(value, *values):
        if isinstance(value, dict):
            return {key: mean(value[key], *(other[key] for other in values)) for key in value}
        return statistics.mean([value, *values])

    return mean(*runs)


def test_accuracy_on_the_academic_graph(benchmark):
    arguments = GRAPHS["academic"](), HetGNNOptions(), read_tasks(data_path("hetgnn-academic"))
    scores = benchmark.pedantic(mean_metrics, arguments)["academic"]
    for task, methods in scores.items():
        for method, own in methods.items():
            LINES.append(f"academic {task:<15}{method:<13}" + "  ".join(f"{k} {v:.3f}" for k, v in own.items()))
    assert scores["classification"]["hetgnn"]["macro_f1"] >= 0.95
    assert scores["collaboration"]["hetgnn"]["balanced_accuracy"] >= 0.70


@pytest.mark.parametrize("loss", ["walks", "labels"])
def test_accuracy_on_dblp(benchmark, loss):
    metrics = benchmark.pedantic(mean_metrics, (GRAPHS["dblp"](), HetGNNOptions(loss, split="magnn")))
    ours, walks = metrics["test"]["macro_f1"], metrics["walk_vectors"]["test"]["macro_f1"]
    LINES.append(f"dblp/magnn, loss {loss}: test macro F1 {ours:.4f}; walk vectors {walks:.4f}")
    assert ours >= 0.90
