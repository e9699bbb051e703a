import dataclasses
import json
from pathlib import Path

import pytest
import torch

from hetkern import HeteroGraph
from hetkern.training.run import load_run
from tests.cli.support import run_command
from tests.training.tasks import assert_same_bits, small_graph

SMALL = "--dim", 8, "--walks", 1, "--batch-size", 5, "--steps", 2


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    small_graph().save(tmp_path / "small.npz", compress=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("options", ["--epochs 2 --batch-size 50", "--loss labels --epochs 15"])
def test_learns_the_built_in_graph(options):
    out, _ = run_command(
        "train", "hetgnn", "--dim", 16, "--walks", 3, "--lr", 0.02, "--weight-decay", 0, *options.split()
    )
    assert "backend: " in out and "saved in runs/hetgnn" in out
    run = load_run("runs/hetgnn")
    assert min(run.metrics["test"]["macro_f1"], run.metrics["test"]["micro_f1"]) > 0.8
    assert run.metrics["walk_vectors"]["test"]["macro_f1"] > 0.7 and run.metrics["kmeans"]["nmi"] > 0.3
    assert run.history[-1]["loss"] < run.history[0]["loss"]


def test_a_longer_run_resumes_to_the_same_bits_also_from_mapped_features():
    command = "train", "hetgnn", "small.npz", *SMALL, "--hold-out", "writes", "--dropout", 0.2, "--out"
    run_command(*command, "broken", "--epochs", 1, "--mmap")
    run_command(*command, "broken", "--epochs", 3, "--resume", "--mmap")
    out, _ = run_command(*command, "unbroken", "--epochs", 3)
    broken, unbroken = load_run("broken"), load_run("unbroken")
    assert_same_bits(broken.weights | broken.embeddings, unbroken.weights | unbroken.embeddings)
    assert "held out: " in out and 0 <= broken.metrics["links"]["author/writes/paper"]["auc"] <= 1


def test_walks_need_no_labels_also_where_all_are_minus_one():
    HeteroGraph({"a": 3}, {("a", "r", "a"): [[0, 1], [1, 2]]}, y={"a": [-1] * 3}).save("blank.npz")
    run_command("train", "hetgnn", "blank.npz", *SMALL, "--epochs", 1, "--out", "run")
    assert load_run("run").labels is None


def write_academic(folder, area_sizes=(40, 10)):
    """Four areas, each with a venue. Author i writes papers i and i + 4; the last few, in the test period."""
    folder.mkdir()
    old, total = 4 * area_sizes[0], 4 * sum(area_sizes)

    def write(name, lines):
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))

    write("p_v", (f"{paper},{paper % 4}" for paper in range(total)))
    for period, first, last in ("train", 0, old), ("test", old, total):
        write(f"a_p_list_{period}", (f"{i}:{i},{first + (i + 4) % (last - first)}" for i in range(first, last)))
        write(f"p_p_cite_list_{period}", (f"{i}:{(i + 8) % old}" for i in range(first, last)))
        half = [i for i in range(old) if i // 4 % 2 == (period == "test")]
        write(f"a_class_{period}", (f"{i},{i % 4}" for i in half))
        write(f"a_v_list_{period}", (f"{i}:{(i + (period == 'train')) % 4}," for i in half))
        for stem in "a_a_list", "a_p_cite_list":
            write(f"{stem}_{period}", (f"{i}, {(i + 1 + 3 * true) % old}, {true}" for i in half for true in (0, 1)))


def test_the_academic_folder_gets_the_papers_evaluations_and_its_test_period_stays_out():
    write_academic(Path("academic"))
    command = "train", "hetgnn", "academic", "--dim", 16, "--batch-size", 20, "--epochs", 3, "--lr", 0.02, "--out"
    run_command(*command, "first")
    scores = json.loads(Path("first/metrics.json").read_text())["academic"]
    assert all(list(methods) == ["hetgnn", "walk_vectors", "published"] for methods in scores.values())
    expected = {"classification": "macro_f1", "clustering": "nmi", "collaboration": "auc", "new_authors": "macro_f1"}
    for task, score in (expected | {"citation": "balanced_accuracy", "venues": "recall@3"}).items():
        assert min(scores[task][method][score] for method in ("hetgnn", "walk_vectors")) > 0.9, task
    Path("academic/p_p_cite_list_test.txt").write_text("170:1,2,3\n")
    run_command(*command, "second")
    assert_same_bits(load_run("first").embeddings, load_run("second").embeddings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("unlabelled.npz --loss labels", "has none"),
        ("unlabelled.npz --split given", "no labels"),
        ("edgeless.npz", "no edges"),
        ("small.npz --split other", "no split 'other'"),
        ("small.npz --hold-out reads", "must be one of author/writes/paper"),
        ("small.npz --dim 7", "dim must be even"),
        ("small.npz --dim 100000", "dim must be from"),
        ("small.npz --dropout 2", "dropout"),
        ("small.npz --batch-size 0", "batch_size"),
        ("small.npz --neighbours 0", "neighbours"),
        ("small.npz --neighbours 100000", "neighbours"),
        ("small.npz --loss labels --steps 3", "steps is for"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, arguments, message):
    dataclasses.replace(small_graph(), y={}, splits={}).save("unlabelled.npz")
    HeteroGraph({"a": 3}, {}, x={"a": torch.eye(3)}).save("edgeless.npz")
    _, err = run_command("train", "hetgnn", *arguments.split(), status=1)
    assert err.startswith("error: ") and message in err and err.count("\n") == 1
    assert not (tmp_path / "runs").exists()
