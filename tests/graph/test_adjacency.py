import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hetkern
from hetkern import Adjacency
from hetkern.graph import indexing
from hetkern.graph.csr import Csr
from hetkern.graph.layout import Bicliques, Layout, unpickled
from tests.ops import attention_cases as cases
from tests.support import DEVICES, assert_near


def pairs(edge_index):
    return sorted(map(tuple, edge_index.T.tolist()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk", [None, 1000, 7], ids=["default", "torch", "torch in chunks"])
@given(st.lists(st.integers(0, 9), max_size=40))
def test_group_by_is_a_stable_sort(device, chunk, keys):
    with pytest.MonkeyPatch.context() as patch:
        if chunk:
            patch.setattr(indexing, "why_unusable", lambda backend: "hidden")
            patch.setattr(indexing, "SORT_CHUNK", chunk)
        ptr, order = indexing.group_by(torch.tensor(keys, dtype=torch.int32, device=device), 10)
    assert order.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
    assert ptr.tolist() == [sum(key < group for key in keys) for group in range(11)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("few", [0, 1000], ids=["in passes", "by search"])
@given(st.lists(st.lists(st.integers(0, 4), max_size=6), min_size=1, max_size=8), st.lists(st.integers(0, 99)))
def test_transposing_and_selecting_in_torch(device, few, lists, picks):
    def as_lists(csr):
        return [part.tolist() for part in csr.indices.split(csr.indptr.diff().tolist())]

    picks, lengths = [pick % len(lists) for pick in picks], torch.tensor(list(map(len, lists)))
    csr = Csr(indexing.offsets(lengths), torch.tensor([x for row in lists for x in row]).int(), 5).to(device)
    with mock.patch.multiple(indexing, why_unusable=lambda backend: "hidden", FEW_POSITIONS=few):
        transposed, selected = csr.transposed(), csr.select(torch.tensor(picks, device=device).long())
    assert as_lists(transposed) == [[i for i, row in enumerate(lists) for x in row if x == j] for j in range(5)]
    assert as_lists(selected) == [lists[pick] for pick in picks]


def test_group_by_on_several_threads():
    keys, threads = torch.randint(50, (200_000,), dtype=torch.int32), torch.get_num_threads()
    torch.set_num_threads(3)
    order = indexing.group_by(keys, 50)[1]
    torch.set_num_threads(threads)
    assert torch.equal(order.long(), keys.argsort(stable=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", cases.GRAPHS)
def test_every_view_shows_the_same_edges(make, device):
    adjacency, edge_index = make()
    adjacency, rows = adjacency.to(device), [3, 0, 3, adjacency.num_dst - 1]
    assert adjacency.num_edges == edge_index.shape[1]
    for same in adjacency, adjacency.expanded(), copy.deepcopy(adjacency), pickle.loads(pickle.dumps(adjacency)):
        assert pairs(same.edge_index()) == pairs(edge_index)
    assert adjacency.degrees().tolist() == edge_index[1].bincount(minlength=adjacency.num_dst).tolist()
    want = [sorted(edge_index[0, edge_index[1] == row].tolist()) for row in rows]
    assert [sorted(found.tolist()) for found in adjacency.neighbours(rows)] == want
    assert adjacency.neighbours([]) == []


@pytest.mark.parametrize("make", [cases.sparse, cases.bicliques, cases.instances])
def test_weights_of_chosen_rows_rebuild_their_output(make):
    adjacency, edge_index = make()
    h, s_src, s_dst = cases.random_inputs(adjacency)
    rows, want = [5, 0, 7], cases.reference(edge_index, h.double(), s_src.double(), s_dst.double())
    for row, j, alpha in zip(
        rows, adjacency.neighbours(rows), adjacency.attention_weights(rows, s_src, s_dst), strict=True
    ):
        assert_near(torch.einsum("jh,jhd->hd", alpha, h[j]), want[row], 1e-5)


def test_block_diagonal_numbers_on():
    graphs = [cases.bicliques(), cases.no_edges(), cases.sparse(), cases.instances()]
    shifts = torch.tensor([(0, 0), *(adjacency.size for adjacency, _ in graphs)]).cumsum(0)
    joined = Adjacency.block_diagonal([adjacency for adjacency, _ in graphs])
    assert joined.size == tuple(shifts[-1].tolist())
    want = torch.cat([edges + shift[:, None] for (_, edges), shift in zip(graphs, shifts, strict=False)], 1)
    assert pairs(joined.edge_index()) == pairs(want)


def test_symmetric_edges_serve_as_their_own_transpose():
    half = cases.random_edges(9, 9, 20)
    edge_index = torch.cat([half, half.flip(0)], 1).unique(dim=1)
    plain = Adjacency.from_edge_index(edge_index[:, torch.randperm(edge_index.shape[1])], (9, 9)).layout
    adjacency = Adjacency(Layout(9, plain.indptr, plain.indices, distinct=True, symmetric=True))
    terms = torch.randn(2, adjacency.num_edges, 2)
    cases.check(None, (adjacency, adjacency.edge_index()), [*cases.random_inputs(adjacency), *terms])
    assert adjacency.layout.by_src is adjacency.layout.by_dst


def test_bicliques_take_less_room_than_their_edges():
    ids = torch.arange(500)
    adjacency, _ = cases.from_blocks([(ids, ids)], cases.random_edges(1, 1, 0), (500, 500), distinct=True)
    assert 4 * adjacency.num_edges < adjacency.expanded().nbytes < 4.1 * adjacency.num_edges
    assert adjacency.nbytes < 50 * 500


@pytest.mark.parametrize("convert", [torch.Tensor.int, torch.Tensor.short, torch.Tensor.numpy])
def test_takes_any_integers_and_keeps_its_own_copy(convert):
    edge_index, indptr, indices = (convert(torch.tensor(x)) for x in ([[2, 0, 1], [1, 1, 0]], [0, 1, 3], [1, 2, 0]))
    listed, compressed = Adjacency.from_edge_index(edge_index, (3, 2)), Adjacency.from_csr(indptr, indices, (3, 2))
    edge_index[:] = indptr[:] = indices[:] = 99
    assert listed.edge_index().tolist() == [[2, 0, 1], [1, 1, 0]]
    assert compressed.edge_index().tolist() == [[1, 2, 0], [0, 1, 1]]


@pytest.mark.parametrize(
    ("edge_index", "size", "error", "message"),
    [
        ([[0, 3], [0, 1]], (3, 2), IndexError, "a source in edge_index is out of range: got 3 for 3 nodes"),
        ([[0, 1], [0, -1]], (3, 2), IndexError, "a destination in edge_index is out of range: got -1"),
        ([[0, 2**32], [0, 1]], (3, 2), IndexError, "got 4294967296"),
        ([[0.0], [1.0]], (3, 2), TypeError, "edge_index must have an integer dtype"),
        ([[0, 1], [0, 1], [1, 1]], (3, 2), ValueError, r"shape \[2, edges\], got \[3, 2\]"),
        ([0, 1], (3, 2), ValueError, "edge_index must have 2 dimension"),
        ([[0], [0]], 3, TypeError, "size must be two integers"),
        ([[0], [0]], (3, 2**31), ValueError, "size must be two node counts"),
    ],
)
def test_bad_edges_are_named(edge_index, size, error, message):
    with pytest.raises(error, match=message):
        Adjacency.from_edge_index(torch.tensor(edge_index), size)


@pytest.mark.parametrize(
    ("indptr", "indices", "error", "message"),
    [
        ([0, 2], [0, 1], ValueError, "indptr must have num_dst"),
        ([1, 1, 2], [0, 1], ValueError, "indptr must run from 0"),
        ([0, 1, 3], [0, 1], ValueError, "indptr must run from 0"),
        ([0, 5, 2], [0, 1], ValueError, "indptr must not decrease"),
        ([0, 1, 2], [0, 3], IndexError, "a source in indices is out of range"),
    ],
)
def test_bad_csr_is_named(indptr, indices, error, message):
    with pytest.raises(error, match=message):
        Adjacency.from_csr(np.array(indptr), np.array(indices), (3, 2))


def test_bad_rows_are_named():
    with pytest.raises(IndexError, match="a destination in rows is out of range: got 12"):
        hetkern.Adjacency.neighbours(cases.sparse()[0], [12])


def test_block_diagonal_keeps_the_callers_edge_order():
    (first, a), (last, b) = cases.sparse(), cases.hubs()
    middle = Adjacency.from_csr(torch.tensor([0, 2]), torch.tensor([1, 0]), (2, 1))
    want = torch.cat([a, torch.tensor([[21, 20], [12, 12]]), b + torch.tensor([[22], [13]])], 1)
    assert torch.equal(Adjacency.block_diagonal([first, middle, last]).edge_index(), want)


def test_listing_more_edges_than_fit_is_refused():
    ids, ptr = torch.arange(2_000_000, dtype=torch.int32), torch.tensor([0, 2_000_000])
    adjacency = Adjacency(Layout(len(ids), torch.zeros(len(ids) + 1).long(), ids[:0], Bicliques(ptr, ids, ptr, ids)))
    for listing in adjacency.expanded, adjacency.edge_index:
        with pytest.raises(MemoryError, match="listing 4,000,000,000,000 edges"):
            listing()


def test_pickles_of_format_1_load_and_newer_ones_are_refused():
    def stored(version):
        ptr, ids = torch.tensor([0, 2]), torch.tensor([0, 1], dtype=torch.int32)
        indptr, indices = torch.tensor([0, 0, 1]), torch.tensor([2], dtype=torch.int32)
        return Adjacency(unpickled(version, 3, indptr, indices, Bicliques(ptr, ids, ptr, ids), None, True, False, None))

    assert stored(1).edge_index().tolist() == [[0, 1, 2, 0, 1], [0, 0, 1, 1, 1]]
    with pytest.raises(ValueError, match="format 2 by a newer hetkern"):
        stored(2)


def test_a_lone_row_is_refused_by_name():
    with pytest.raises(ValueError, match="rows must have 1 dimension"):
        Adjacency.from_edge_index(torch.tensor([[0], [0]]), (1, 1)).neighbours(0)
