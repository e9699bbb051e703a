"""Each command on the built-in graph, from the start of its process."""

import time

import pytest

from bench.conftest import LINES
from hetkern.data import synthetic
from tests.cli.support import run_command
from tests.support import run_python

COMMANDS = [
    "--help",
    "doctor",
    "inspect graph.npz",
    "convert graph.npz copy.npz",
    "bench graph.npz --out timings",
    "train han graph.npz --out run",
    "train hetgnn graph.npz --epochs 2 --out run",
    "predict trained graph.npz",
    "embed trained",
    "explain trained 7",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_command(benchmark, tmp_path, command):
    synthetic.academic().save(tmp_path / "graph.npz")
    if "trained" in command:
        run_command(
            "train", "han", tmp_path / "graph.npz", "--epochs", 1, "--no-pictures", "--out", tmp_path / "trained"
        )
    start = time.perf_counter()
    benchmark.pedantic(run_python, ("-m", "hetkern", *command.split()), {"cwd": tmp_path})
    LINES.append(f"hetkern {command}: {time.perf_counter() - start:.1f} s")


def test_import(benchmark):
    program = (
        "import time, torch; t = time.perf_counter(); from hetkern import attention; print(time.perf_counter() - t)"
    )
    seconds = float(benchmark.pedantic(run_python, ("-c", program), warmup_rounds=1)[0])
    LINES.append(f"import after torch's: {seconds:.2f} s  target 0.2 s: {'met' if seconds < 0.2 else 'MISSED'}")
