"""`bilstm_mean` beside `nn.LSTM` on gathered rows, with d = 128."""

import pytest
import torch

from bench.support import DEVICE, ON_GPU, needs_gpu
from hetkern.benchmark.bilstm_mean import bilstm_calls
from tests.ops.bilstm_cases import ragged_table

PEER = "nn.LSTM"
TARGET = 6 if ON_GPU else 2
LARGE = 28_646 if ON_GPU else 8_000
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def features(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE, dtype=dtype)


def table_of(rows, nodes, slots=10):
    return torch.randint(nodes, (rows, slots), device=DEVICE)


@dtypes
@pytest.mark.parametrize("rows", [3_000, 28_646, 200_000] if ON_GPU else [2_000, LARGE])
def test_training(race, rows, dtype):
    timings = race(
        bilstm_calls(features(rows, 128, dtype=dtype), table_of(rows, rows)), {PEER: TARGET if rows >= LARGE else 1}
    )
    if rows >= LARGE and timings[PEER]:
        assert 3 * timings["hetkern"].peak_mib <= timings[PEER].peak_mib


@dtypes
def test_inference(race, dtype):
    race(bilstm_calls(features(LARGE, 128, dtype=dtype), table_of(LARGE, LARGE), train=False), {PEER: 2})


@pytest.mark.parametrize("items", [1, 3, 5])
def test_content(race, items):
    race(bilstm_calls(features(LARGE, items, 128), None), {PEER: 1})


@pytest.mark.parametrize("nodes", [18, 20 * LARGE], ids=["hubs", "mostly unused"])
def test_ragged(race, nodes):
    race(bilstm_calls(features(nodes, 128), ragged_table(LARGE, 10, nodes, DEVICE)), {PEER: 2})


@pytest.mark.parametrize("hidden", [25, 128, 256])
def test_other_widths(race, hidden):
    rows = LARGE if ON_GPU else 2_000
    race(bilstm_calls(features(rows, 2 * hidden), table_of(rows, rows), hidden), {PEER: 1})


@needs_gpu
@dtypes
@pytest.mark.parametrize("rows", [3_000, LARGE])
def test_device_time(race, rows, dtype):
    """What a captured step pays. At these sizes an eager call waits for the host."""
    calls = bilstm_calls(features(rows, 128, dtype=dtype), table_of(rows, rows))
    race(calls, {PEER: TARGET if rows >= LARGE else 2}, clock="device_ms")
