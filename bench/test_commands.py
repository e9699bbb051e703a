"""Each command on the built-in graph, from the start of its process, and each reader of a published format."""

import time
from functools import partial

import numpy as np
import pytest
import torch

import hetkern
from bench.conftest import LINES
from bench.support import data_path
from hetkern.data import synthetic
from tests.support import run_python

HOST = torch.device("cpu")
COMMANDS = [
    "--help",
    "doctor",
    "inspect graph.npz",
    "convert graph.npz copy.npz",
    "bench graph.npz --out timings",
    "train han graph.npz --out run",
    "train hetgnn graph.npz --epochs 2 --out run",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_command(benchmark, tmp_path, command):
    synthetic.academic().save(tmp_path / "graph.npz")
    start = time.perf_counter()
    benchmark.pedantic(run_python, ("-m", "hetkern", *command.split()), {"cwd": tmp_path})
    LINES.append(f"hetkern {command}: {time.perf_counter() - start:.1f} s")


def test_import(benchmark):
    program = (
        "import time, torch; t = time.perf_counter(); from hetkern import attention; print(time.perf_counter() - t)"
    )
    seconds = float(benchmark.pedantic(run_python, ("-c", program), warmup_rounds=1)[0])
    LINES.append(f"import after torch's: {seconds:.2f} s  target 0.2 s: {'met' if seconds < 0.2 else 'MISSED'}")


@pytest.mark.parametrize("name", ["hgb-imdb/IMDB.zip", "hgb-aminer/AMiner.zip", "hetgnn-academic"])
def test_reading_a_published_format(race, name):
    race({"hetkern.load": partial(hetkern.load, data_path(name))}, device=HOST)


def test_reading_an_npz_file(race, tmp_path):
    path = tmp_path / "graph.npz"
    synthetic.mag_like(0.1).save(path, compress=False)
    contenders = {
        "hetkern.load": partial(hetkern.load, path),
        "hetkern.load, mapped": partial(hetkern.load, path, mmap=True),
        "numpy.load, unchecked": lambda: dict(np.load(path)),
    }
    race(contenders, device=HOST)
