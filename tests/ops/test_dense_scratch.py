"""The CPU kernels' own memory, which torch's profiler does not see."""

import sys

import pytest

from tests.support import run_python, usable

GROWTH = """
import re, torch
from hetkern.ops.classifier_loss import classifier_loss
from hetkern.ops.paths import Group
from hetkern.ops.project import project
from hetkern.ops.semantic_attention import Scorer, semantic_attention

def peak_mib():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

torch.set_num_threads(64)
x, labels = torch.randn(6144, 2048), torch.arange(6144) % 1024
weight, bias = torch.randn(1024, 2048, requires_grad=True), torch.randn(1024)
out = {call}.sum()
before = peak_mib()
out.backward()
print(peak_mib() - before)
"""
CALLS = {
    "project": "project(x, weight.T[None], dropout=0.5)",
    "classifier_loss": "classifier_loss(x, weight, bias, labels)",
    "semantic_attention": "semantic_attention(x, [Group(2, 3072)], Scorer(weight, bias, bias))[0]",
}


@pytest.mark.skipif(sys.platform != "linux" or not usable("cpu"), reason="needs /proc and the CPU kernels")
@pytest.mark.parametrize("op", CALLS)
def test_many_threads_do_not_each_hold_a_large_weights_gradient(op):
    growth, _ = run_python("-c", GROWTH.format(call=CALLS[op]))
    assert int(growth) < 400  # 64 gradients would take 512 MiB
