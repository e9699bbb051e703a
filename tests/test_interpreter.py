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


@triton.jit
def reverse_kernel(scratch, target, step, BARRIER: tl.constexpr):
    place = tl.arange(0, 4)
    tl.store(scratch + place * step, place)
    if BARRIER:
        tl.debug_barrier()
    tl.store(target + place, tl.load(scratch + 3 - place))


@triton.jit
def count_kernel(count, PEEK: tl.constexpr):
    if PEEK and tl.program_id(0) == 1:
        tl.load(count)
    else:
        tl.atomic_add(count, 1)


@pytest.mark.parametrize(
    ("in_place", "read_at", "write_at", "stride", "fault"),
    [
        (False, 5, 0, 4, "out of bounds"),
        (False, 0, -1, 4, "out of bounds"),
        (False, 0, 0, 3, "store races with another program's store"),
        (True, 0, 4, 4, "load races with another program's store"),
        (True, 1, 0, 4, "no barrier"),
        (True, 4, 0, 4, "store races with another program's load"),
    ],
)
def test_a_planted_fault_is_found(in_place, read_at, write_at, stride, fault):
    source, _, target = torch.zeros(3, 12)
    copy_kernel[(2,)](source, target, 0, 0, 4)
    with pytest.raises(triton.runtime.errors.InterpreterError, match=fault):
        copy_kernel[(2,)](source, source if in_place else target, read_at, write_at, stride)


@pytest.mark.parametrize(("step", "barrier", "fault"), [(1, False, "no barrier"), (0, True, "two values")])
def test_a_race_between_one_programs_threads_is_found(step, barrier, fault):
    scratch, target = torch.zeros(2, 4, dtype=torch.int32)
    reverse_kernel[(1,)](scratch, target, 1, True)
    assert target.tolist() == [3, 2, 1, 0]
    with pytest.raises(triton.runtime.errors.InterpreterError, match=fault):
        reverse_kernel[(1,)](scratch, target, step, barrier)


def test_a_load_beside_another_programs_atomic_is_found():
    count = torch.zeros(1, dtype=torch.int32)
    count_kernel[(2,)](count, False)
    assert count == 2
    with pytest.raises(triton.runtime.errors.InterpreterError, match="load races with another program's atomic"):
        count_kernel[(2,)](count, True)
