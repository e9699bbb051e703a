import functools
import subprocess
import sys

import pandas as pd
import pytest
import torch

import hetkern
from tests.cli.support import run_command
from tests.support import ROOT, run_python


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edges = torch.stack([torch.arange(60), torch.randint(5, (60,))])
    hetkern.HeteroGraph({"=a$_": 60, "b$": 5}, {("=a$_", "in", "b$"): edges}).save("graph.npz")
    return functools.partial(run_command, "bench", "graph.npz", "--seconds", 0.002)


def test_writes_a_table_and_a_chart_and_keeps_earlier_ones(bench, tmp_path):
    pytest.importorskip("torch_geometric")
    bench()
    table = pd.read_csv("bench.csv")
    assert table["contender"].tolist() == ["hetkern", "PyG", "two SpMMs", "hetkern", "nn.LSTM"]
    assert table["workload"][0] == "'=a$_-b$-=a$_"
    assert table["time over hetkern's"][1] == pytest.approx(table["ms"][1] / table["ms"][0])
    assert table["peak MiB"][1] > table["peak MiB"][0] > 0
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert "bench.csv exists" in bench(status=1)[1]
    assert bench("--out", "bench.csv", status=1) == ("", "error: bench.csv is a file, and --out must be a folder\n")


def test_peers_that_do_not_fit_are_left_out(bench, monkeypatch):
    monkeypatch.setattr("hetkern.benchmark.own_graph.available_bytes", lambda device: 0)
    assert "too large" in bench("--dtype", "bfloat16")[0]
    assert pd.read_csv("bench.csv").set_index("contender")["ms"].isna()["two SpMMs"]


def test_the_libraries_print_nothing(bench, monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    done = subprocess.run([sys.executable, "-m", "hetkern", *map(str, bench.args)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_pyg_that_fails_to_load_is_left_out_with_the_reason(bench, tmp_path):
    (tmp_path / "torch_geometric.py").write_text("import torch; torch.jit.no_such_function")
    printed, _ = run_python("-m", "hetkern", *map(str, bench.args), cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert "PyG is left out" in printed and "no_such_function" in printed and "torch<2.16" in printed
    assert pd.read_csv("bench.csv")["contender"].tolist() == ["hetkern", "two SpMMs", "hetkern", "nn.LSTM"]
