import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hetkern.graph.indexing import offsets
from hetkern.graph.schedule import STRIDE, Ranges, Tiles, plan
from tests.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@given(st.lists(st.sampled_from([0, 1, 31, 256, 257, 1000, 70_001]), min_size=1, max_size=8))
def test_segments_hold_each_edge_once_and_slots_follow_the_cut_rows(device, lengths):
    length = torch.tensor(lengths, device=device)
    ptr, rows = offsets(length), torch.arange(len(lengths), dtype=torch.int32, device=device)
    made = plan(Ranges(rows, ptr[:-1], length, None, None), len(lengths), sum(lengths), scan=False)
    assert (made.length.diff() <= 0).all()
    cuts = {row: (first, pieces) for row, first, pieces in torch.stack(made[6:9], 1).tolist()}
    for row in range(len(lengths)):
        starts, sizes, slots = zip(*sorted(torch.stack(made[1:4], 1)[made.row == row].tolist()), strict=True)
        assert [start + size for start, size in zip(starts, sizes, strict=True)] == [*starts[1:], ptr[row + 1]]
        first, pieces = cuts.get(row, (-1, 1))
        assert starts[0] == ptr[row] and list(slots) == list(range(first, first + pieces))
    assert made.slots == sum(pieces for _, pieces in cuts.values())


def test_a_long_row_is_cut_alike_when_half_precision_is_the_default():
    ranges = Ranges(torch.tensor([0]).int(), torch.tensor([0]), torch.tensor([70_001]), None, None)
    want = plan(ranges, 1, 70_001, scan=False).length
    torch.set_default_dtype(torch.float16)
    try:
        assert plan(ranges, 1, 70_001, scan=False).length.equal(want)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_sample_meets_every_phase_of_any_period():
    """Scores that repeat along a block would otherwise crowd into a few buckets of the sort."""
    count = 1 << 20
    sample = Tiles(torch.arange(count, dtype=torch.int32), torch.tensor([count])).sample.nodes
    for period in range(STRIDE, 128 * STRIDE, STRIDE):
        assert (sample % period).bincount(minlength=period).all(), period
