"""The attention op on plain CSR, forward plus backward unless it says inference."""

import pytest
import torch

import hetkern
from bench import workloads
from bench.support import ON_GPU
from hetkern.benchmark.attention import AttentionCalls

GRAPHS = ["tiny", "imdb-mam", "acm-psp", "dblp-aptpa", "amazon-ubu", "mag-like-pap", "skewed", "thin"]
if ON_GPU:
    GRAPHS += ["yelp-ubcibu", "aminer-pcp"]
# PyG holds several [edges, features] tensors.
PYG_ELEMENTS = 64 * (70_000_000 if ON_GPU else 8_000_000)


def spmm_target(name, adjacency):
    """How many times two SpMMs' time ours may be."""
    if not ON_GPU:
        return 1.5 if name in workloads.REAL else None
    return None if adjacency.num_edges < 1_000_000 else 1.35 if name == "thin" else 1.2


@pytest.mark.parametrize("name", GRAPHS)
def test_beside_spmm(race, name):
    adjacency = workloads.csr(name)
    calls, target = AttentionCalls(adjacency), spmm_target(name, adjacency)
    contenders = {
        "hetkern": calls.hetkern(),
        "two SpMMs": calls.spmm(),
        "hetkern, dropout 0.6": calls.hetkern(dropout=0.6),
        "hetkern, bfloat16": AttentionCalls(adjacency, dtype=torch.bfloat16).hetkern(),
    }
    if "cuda" in hetkern.backends() and ON_GPU:
        contenders["hetkern, CUDA C++"] = calls.hetkern(backend="cuda")
    race(contenders, faster={"two SpMMs": target and 1 / target}, clock="device_ms", seconds=0.1 if ON_GPU else 0.5)


@pytest.mark.parametrize("name", GRAPHS[:8])
def test_beside_pyg(race, name):
    calls = AttentionCalls(workloads.csr(name))
    if calls.adjacency.num_edges * 64 > PYG_ELEMENTS:
        pytest.skip("too large for PyG")
    contenders = {"hetkern": calls.hetkern(), "PyG": calls.pyg(), "PyG compiled": calls.pyg(compiled=True)}
    race(contenders, faster={"PyG": 1, "PyG compiled": 1}, seconds=0.1)


@pytest.mark.parametrize("train", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("shape", workloads.SHAPES, ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("name", ["imdb-mam", "dblp-aptpa", "skewed"])
def test_shapes(race, name, shape, train):
    adjacency = workloads.csr(name)
    calls = AttentionCalls(adjacency, *shape, train=train)
    contenders = {"hetkern": calls.hetkern(), "SpMM": calls.spmm()}
    for dtype in torch.float16, torch.bfloat16:
        contenders[f"hetkern, {dtype}"] = AttentionCalls(adjacency, *shape, dtype, train).hetkern()
    if "cuda" in hetkern.backends() and ON_GPU:
        contenders["hetkern, CUDA C++"] = calls.hetkern(backend="cuda")
    if name == "imdb-mam":
        contenders |= {"hetkern, plain torch": calls.hetkern(backend="torch"), "PyG": calls.pyg()}
    race(contenders, faster={"PyG": 1}, clock="device_ms", seconds=0.02 if ON_GPU else 0.2)
