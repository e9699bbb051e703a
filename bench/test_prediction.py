"""`predict`, `embed` and `explain` from the arguments to the written file, and a run's pictures."""

import dataclasses
from functools import partial

import pytest
import torch

import hetkern
from bench.support import DEVICE, ON_GPU
from hetkern.data import synthetic
from hetkern.reports.run_pictures import drawings
from hetkern.reports.tables import write_table
from tests.cli.support import run_command
from tests.reports.runs import made_up_run

HOST = torch.device("cpu")
OPTIONS = {
    "han": "--metapath paper-author-paper --metapath paper-venue-paper --dropout-by source --epochs 1",
    "hetgnn": "--epochs 1 --steps 1 --walks 1",
}


def large_graph():
    graph = synthetic.mag_like(0.25 if ON_GPU else 0.03)
    return dataclasses.replace(
        graph, ids={kind: [f"{kind}{n}" for n in range(count)] for kind, count in graph.num_nodes.items()}
    )


@pytest.mark.parametrize("model", OPTIONS)
@pytest.mark.parametrize("make", [synthetic.academic, large_graph], ids=["small", "large"])
def test_commands(race, tmp_path, model, make):
    graph, data, run = make(), tmp_path / "graph.npz", tmp_path / "run"
    graph.save(data, compress=False)
    run_command("train", model, data, "--out", run, "--device", DEVICE, "--no-pictures", *OPTIONS[model].split())

    def command(*arguments, out="out.csv"):
        return partial(run_command, *arguments, "--out", tmp_path / out, "--overwrite", "--device", DEVICE)

    contenders = {
        "predict RUN DATA": command("predict", run, data),
        "predict RUN": command("predict", run),
        "embed RUN, papers, .parquet": command("embed", run, "--type", "paper", out="out.parquet"),
        "explain RUN NODE": command("explain", run, graph.node_names("paper")[7]),
        "load DATA alone": partial(hetkern.load, data),
    }
    race(contenders, seconds=0.05, device=HOST)


def test_writing_embeddings(race, tmp_path):
    table, path = hetkern.embed(made_up_run(20_000, ["a", "b"])), tmp_path / "out.csv"
    contenders = {"write_table": partial(write_table, table, path), "to_csv": partial(table.to_csv, path, index=False)}
    race(contenders, faster={"to_csv": 5}, seconds=0.05, device=HOST)


def test_a_million_nodes_in_349_classes(race, tmp_path):
    run = made_up_run(1_000_000, [f"venue {nth}" for nth in range(349)])
    contenders = {
        "pictures": lambda: [draw(tmp_path / name) for name, draw in drawings(run).items()],
        "predict, to .csv": lambda: write_table(hetkern.predict(run).table, tmp_path / "out.csv"),
    }
    race(contenders, within_ms=2000, seconds=0.05, device=HOST)
