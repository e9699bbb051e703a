import dataclasses
import json
import signal
import subprocess
import sys
import time

import pytest
import torch

from hetkern import HeteroGraph
from hetkern.nn import HAN
from hetkern.training.checkpoint import Checkpoint
from hetkern.training.run import load_run
from tests.cli.support import run_command
from tests.training.tasks import assert_same_bits, small_graph


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    small_graph().save(tmp_path / "small.npz")
    monkeypatch.chdir(tmp_path)


def test_learns_the_built_in_graph(tmp_path):
    out, _ = run_command("train", "han", "--epochs", 25, "--lr", 0.02, "--dropout-by", "source")
    assert "backend: " in out and "saved in runs/han" in out
    metrics = json.loads((tmp_path / "runs/han/metrics.json").read_text())
    assert min(metrics["test"]["macro_f1"], metrics["test"]["micro_f1"], metrics["knn"]["20%"]["macro_f1"]) > 0.7
    assert metrics["kmeans"]["nmi"] > 0.4 and 0 < metrics["test"]["loss"] < 1
    assert sum(metrics["semantic_weights"].values()) == pytest.approx(1)


def test_options_reach_the_model_and_each_run_gets_a_folder():
    common = "train", "han", "small.npz", "--epochs", 1, "--metapath", "paper/~writes/author/writes/paper"
    run_command(*common)
    run_command(*common, "--heads", 2, "--width", 3, "--no-self-loops", "--instances", "--dropout-by", "source")
    first, second = load_run("runs/han-small"), load_run("runs/han-small-2")
    assert list(first.metrics["semantic_weights"]) == ["paper-author-paper"]
    assert (first.embeddings["paper"].shape, second.embeddings["paper"].shape) == ((41, 64), (41, 6))
    edges = small_graph().metapath("paper-author-paper", instances=True).num_edges
    assert second.metrics["training"]["meta-paths"] == f"paper-author-paper ({edges} edges)"
    assert second.config["model"]["dropout_by"] == "source"


@pytest.mark.parametrize("sampling", [(), ("--fanout", 3)])
def test_mapped_features_give_the_same_run(sampling):
    small_graph().save("plain.npz", compress=False)
    for out, flags in ("read", ()), ("mapped", ("--mmap",)):
        run_command("train", "han", "plain.npz", "--epochs", 2, "--out", out, *sampling, *flags)
    assert_same_bits(load_run("mapped").embeddings, load_run("read").embeddings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npz", "missing.npz: No such file"),
        ("unlabelled.npz", "no labels"),
        ("small.npz --metapath paper-nobody-paper", "nobody"),
        ("small.npz --metapath paper-author", "no meta-path ends in the target type 'paper'"),
        ("small.npz --split other", "no split 'other'; the graph has 'given'"),
        ("small.npz --target author", "--target must be a type with labels ('paper')"),
        ("small.npz --dropout 1.5", "dropout"),
        ("small.npz --dropout-by node", "dropout_by must be one of"),
        ("missing.npz --heads 1000000000", "heads * width must be at most 65,536"),
        ("missing.npz --layers 1000000000 --fanout 2", "layers must be at most 1,000"),
        ("small.npz --layers 1000 --heads 8192 --fanout 2", "the weights needs at least"),
        ("small.npz --epochs 0", "epochs must be"),
        ("small.npz --device cuda:99", "device must be"),
        ("small.npz --backend other", "backend must be one of"),
        ("small.npz --backend cuda --device cpu", "backend 'cuda'"),
        ("small.npz --fanout 0", "fanout"),
        ("small.npz --fanout 2 --fanout 2", "give --fanout once"),
        ("small.npz --batch-size 8", "add --fanout"),
        ("small.npz --fanout 2 --instances", "cannot go with --instances"),
        ("small.npz --resume", "need the run's folder"),
        ("small.npz --out small.npz", "must be a folder"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, arguments, message):
    dataclasses.replace(small_graph(), y={}, splits={}).save("unlabelled.npz")
    _, err = run_command("train", "han", *arguments.split(), status=1)
    assert err.startswith("error: ") and message in err and err.count("\n") == 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["small.npz", "unlabelled.npz"]


def test_running_out_of_memory_names_the_options_that_help(monkeypatch):
    monkeypatch.setattr(HAN, "loss", lambda model, x, *_: torch.empty(1 << 60, device=x["paper"].device))
    _, err = run_command("train", "han", "small.npz", status=1)
    assert err.startswith("error: out of memory") and "--fanout 20" in err


def test_a_step_that_cannot_fit_in_host_memory_is_refused(monkeypatch):
    monkeypatch.setattr("hetkern.training.han.memory.available_bytes", lambda _: 50_000)
    _, err = run_command("train", "han", "small.npz", "--device", "cpu", status=1)
    assert "needs about 225.5 KiB" in err and "--fanout 20" in err


def test_names_stay_text():
    graph, name = small_graph(), "[/b]:smile:"
    edges = {(name, "self", name): torch.arange(41).expand(2, -1)}
    HeteroGraph({name: 41}, edges, y={name: graph.y["paper"]}).save("odd.npz")
    out, _ = run_command("train", "han", "odd.npz", "--epochs", 1, "--out", "\x1b[2J")
    assert f"target: {name}" in out and r"saved in \x1b[2J" in out


def test_killed_and_interrupted_runs_resume_to_the_same_bits(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    arguments = ["train", "han", "small.npz", "--fanout", "3", "--batch-size", "6", "--patience", "9999"]
    checkpoint = tmp_path / "broken" / "checkpoint.safetensors"

    def epochs_saved():
        return len(Checkpoint.decode(checkpoint.read_bytes(), "it").record["history"]) if checkpoint.exists() else 0

    # With a checkpoint at every step, a signal often falls within a write.
    flags = ["--epochs", "9999", "--out", "broken", "--resume", "--checkpoint-seconds", "0"]
    for number, status in (signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130):
        wanted = epochs_saved() + 2
        with subprocess.Popen([sys.executable, "-m", "hetkern", *arguments, *flags], stderr=subprocess.PIPE) as process:
            try:
                while process.poll() is None and epochs_saved() < wanted:
                    time.sleep(0.01)
            finally:
                process.send_signal(number)
            err = process.communicate(timeout=60)[1].decode()
        assert process.returncode == status, err
    assert "--out broken --resume" in err and "Traceback" not in err
    epochs = epochs_saved() + 3
    run_command(*arguments, "--epochs", epochs, "--out", "broken", "--resume")
    run_command(*arguments, "--epochs", epochs, "--out", "unbroken")
    broken, unbroken = load_run("broken"), load_run("unbroken")
    assert broken.history == unbroken.history
    assert_same_bits(broken.weights | broken.embeddings, unbroken.weights | unbroken.embeddings)
