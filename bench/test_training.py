"""Whole runs of HAN: their accuracy, and their time on small graphs and at ogbn-mag's size."""

import copy
import dataclasses
import json
import statistics
import subprocess
import sys

import pytest
import torch

import hetkern
from bench.conftest import LINES
from bench.support import DEVICE, ON_GPU, WORLD, data_path
from hetkern.data import synthetic
from hetkern.training.han import Plan, han_task
from hetkern.training.han.memory import step_bytes
from hetkern.training.loop import Trainer
from hetkern.training.task import Settings

# The split, and the least mean test macro F1.
ACCURACY = {"acm": ("heco20", 0.87), "dblp": ("heco20", 0.90), "imdb": ("magnn", 0.55), "acm3025": ("han", 0.84)}
PAP, PFP, PVP = "paper-author-paper", "paper-field-paper", "paper-venue-paper"
CITES = "paper/cites/paper"
MAG_SCALE = 1.0 if ON_GPU else 0.1


def trainer_for(graph, plan, seed=0, **settings):
    torch.manual_seed(seed)
    return Trainer(han_task(graph, WORLD, plan), Settings(**settings), WORLD)


def one_more_epoch(trainer):
    def call():
        epochs = len(trainer.history) + 1
        trainer.settings = dataclasses.replace(trainer.settings, epochs=epochs, patience=epochs)
        trainer.fit()

    return call


def mean_macro_f1(name, seeds=5, **plan):
    graph, split = hetkern.load(data_path(f"{name}.npz")), ACCURACY[name][0]
    runs = []
    for seed in range(seeds):
        trainer = trainer_for(graph, Plan(split=split, **plan), seed)
        trainer.fit()
        with torch.no_grad():
            runs.append(trainer.task.finish().metrics)
    f1 = [run["test"]["macro_f1"] for run in runs]
    knn = statistics.mean(run["knn"]["20%"]["macro_f1"] for run in runs)
    nmi, ari = (statistics.mean(run["kmeans"][score] for run in runs) for score in ("nmi", "ari"))
    LINES.append(
        f"{name}/{split} {plan or ''}: test macro F1 {statistics.mean(f1):.4f} ({min(f1):.4f} to {max(f1):.4f}), "
        f"KNN at 20 % {knn:.4f}, NMI {nmi:.4f}, ARI {ari:.4f}"
    )
    return statistics.mean(f1)


@pytest.mark.parametrize("name", ACCURACY)
def test_accuracy_of_five_seeds(benchmark, name):
    assert benchmark.pedantic(mean_macro_f1, (name,)) >= ACCURACY[name][1]


@pytest.mark.parametrize("name", ["acm", "dblp"])
def test_sampled_accuracy(benchmark, name):
    assert benchmark.pedantic(mean_macro_f1, (name, 2), {"fanout": [20]}) >= mean_macro_f1(name, 2) - 0.015


@pytest.mark.parametrize("name", ["imdb", "acm", "dblp"])
def test_epoch_with_validation(race, name):
    graph, ways = (
        hetkern.load(data_path(f"{name}.npz")),
        {"default": True} | ({"no CUDA graphs": False} if ON_GPU else {}),
    )
    race({way: one_more_epoch(trainer_for(graph, Plan(), cuda_graphs=graphs)) for way, graphs in ways.items()})


def sampled_over_all_papers(scale):
    graph = synthetic.mag_like(scale, DEVICE)
    graph = dataclasses.replace(graph, splits={"all": (torch.arange(graph.num_nodes["paper"]), [], [])})
    return trainer_for(graph, Plan([PAP, PFP, CITES], fanout=[20]))


def test_sampled_epoch_at_mag_size(race):
    trainer = sampled_over_all_papers(MAG_SCALE)
    loader, bare = trainer.task.loader, copy.copy(trainer.task.loader)
    bare.x = {}
    contenders = {
        "epoch": one_more_epoch(trainer),
        "sampling alone": lambda: sum(1 for _ in bare),
        "sampling and features": lambda: sum(1 for _ in loader),
    }
    race(contenders, within_ms=1000 if ON_GPU else None, seconds=0.1)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("paths", [[PAP, PVP], [PAP, PVP, CITES]], ids=len)
def test_memory_formula(race, paths, layers):
    graph = synthetic.mag_like(MAG_SCALE / 5, DEVICE)
    trainer = trainer_for(graph, Plan(paths, options={"layers": layers, "dropout_by": "source"}), cuda_graphs=False)
    measured = race({"epoch": one_more_epoch(trainer)}, seconds=0.05)["epoch"].peak_mib
    formula = step_bytes(graph, paths, trainer.task.model.options) / 2**20
    LINES.append(f"  the formula gives {formula:.0f} MiB, {formula / measured:.2f} times the peak")


def test_command_on_the_whole_graph_at_mag_size(benchmark, tmp_path):
    """From the start of the process to the saved run."""
    synthetic.mag_like(MAG_SCALE, DEVICE).save(tmp_path / "mag.npz", compress=False)
    options = f"--metapath {PAP} --metapath {PVP} --dropout-by source --device {DEVICE} --patience 200"
    command = [sys.executable, "-m", "hetkern", "train", "han", tmp_path / "mag.npz", "--out", tmp_path]
    benchmark.pedantic(subprocess.check_output, ([*command, *options.split(), "--epochs", "200" if ON_GPU else "2"],))
    course = json.loads((tmp_path / "metrics.json").read_text())["training"]
    LINES.append(
        f"train han on {course['meta-paths']}: {course['epochs']} epochs in {course['seconds']:.1f} s, "
        f"the whole command in {benchmark.stats['mean']:.1f} s" + (" (target 30 s)" if ON_GPU else "")
    )
