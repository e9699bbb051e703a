"""The interpreter's checks find planted faults."""

import pytest
import torch

from hetkern.backend import interpreting

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(not interpreting(), reason="Triton runs on the GPU")


@triton.jit
def copy_kernel(source, target, read_at, write_at, stride):
    place = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(target + write_at + tl.program_id(0) * stride + tl.arange(0, 4), tl.load(source + read_at + place))


@pytest.mark.parametrize(
    ("in_place", "read_at", "write_at", "stride", "fault"),
    [
        (False, 5, 0, 4, "out of bounds"),
        (False, 0, -1, 4, "out of bounds"),
        (False, 0, 0, 3, "two programs write"),
        (True, 0, 1, 4, "reads what another writes"),
        (True, 1, 0, 4, "writes what another reads"),
    ],
)
def test_a_planted_fault_is_found(in_place, read_at, write_at, stride, fault):
    source, _, target = torch.zeros(3, 12)
    copy_kernel[(2,)](source, source if in_place else target, 0, 0, 4)
    with pytest.raises(triton.runtime.errors.InterpreterError, match=fault):
        copy_kernel[(2,)](source, source if in_place else target, read_at, write_at, stride)
