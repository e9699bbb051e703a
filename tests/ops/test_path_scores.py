import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern.ops.path_scores import path_scores
from hetkern.ops.paths import Wiring
from tests.ops.dense_cases import BACKENDS, assert_matches, each_backend

OWN_TABLES = Wiring((70, 70), (0, 1), (0, 1), (70, 33))
SHARED_TABLES = Wiring((40, 0, 75, 3), (0, 2, 0, 1), (2, 2, 0, 0), (75, 9, 0, 40))


def check(backend, wiring, heads, width, dtype=torch.float32, order=1):
    def reference(h, att_src, att_dst):
        tables = h.split(wiring.sizes)
        sources = [tables[table] for table in wiring.sources]
        destinations = [tables[table][:count] for table, count in zip(*wiring[2:], strict=True)]
        sides = zip(sources, att_src, strict=True), zip(destinations, att_dst, strict=True)
        return torch.cat(sources), *(torch.cat([(rows * att).sum(2) for rows, att in side]) for side in sides)

    tensors = [torch.randn(sum(wiring.sizes), heads, width), *torch.randn(2, len(wiring.sources), heads, width)]
    assert_matches(lambda *x: path_scores(*x, wiring, backend), reference, tensors, backend, dtype, order)


@each_backend
@pytest.mark.parametrize("wiring", [OWN_TABLES, SHARED_TABLES])
@pytest.mark.parametrize(("heads", "width"), [(8, 8), (3, 11)])
def test_matches_float64(backend, wiring, heads, width):
    check(backend, wiring, heads, width)


@each_backend
def test_half_precision(backend):
    check(backend, SHARED_TABLES, 2, 4, torch.bfloat16)


@each_backend
@pytest.mark.parametrize("wiring", [OWN_TABLES, SHARED_TABLES])
def test_second_derivatives(backend, wiring):
    check(backend, wiring, 2, 4, order=2)


@settings(max_examples=12)
@given(st.data(), st.lists(st.integers(0, 9), min_size=1, max_size=4), st.sampled_from(BACKENDS))
def test_any_wiring(data, sizes, backend):
    table = st.integers(0, len(sizes) - 1)
    ends = data.draw(st.lists(st.tuples(table, table), min_size=1, max_size=4))
    counts = tuple(data.draw(st.integers(0, sizes[destination])) for _, destination in ends)
    check(backend, Wiring(tuple(sizes), *zip(*ends, strict=True), counts), 2, 4)


def test_wiring_out_of_range_is_refused():
    h, att = torch.randn(5, 2, 4), torch.randn(1, 2, 4)
    for wiring in Wiring((5,), (1,), (0,), (5,)), Wiring((5,), (0,), (0,), (6,)):
        with pytest.raises(IndexError, match="a path reads table"):
            path_scores(h, att, att, wiring)
    with pytest.raises(ValueError, match="h must have shape"):
        path_scores(h, att, att, Wiring((6,), (0,), (0,), (5,)))
