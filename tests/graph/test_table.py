import pickle

import pytest
import torch
from torch.utils._pytree import tree_map

import hetkern
from hetkern import Adjacency
from hetkern.graph.table import TableAdjacency
from tests.support import assert_near, device_of, usable, with_gradients

TABLES = {"ragged": [[2, 0, 3], [-1, -1, -1], [3, -1, -1], [0, 3, -1]], "empty": [[-1, -1, -1]]}


def both(rows, device="cpu"):
    """A table over five sources, and the same edges from a list."""
    table = torch.tensor(rows, dtype=torch.int32, device=device)
    listed = torch.stack([table[table >= 0].long(), (table >= 0).nonzero()[:, 0]])
    return TableAdjacency(table, 5), Adjacency.from_edge_index(listed, (5, len(table)))


@pytest.mark.parametrize("backend", usable())
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("edge_score", [False, True])
def test_attention_is_that_of_the_listed_edges(edge_score, name, backend):
    device = device_of(backend)
    table, listed = both(TABLES[name], device)
    shapes = [(5, 2, 8), (5, 2), (table.num_dst, 2), (listed.num_edges, 2)][: 3 + edge_score]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    grad = torch.randn(table.num_dst, 2, 8)

    def results(adjacency):
        def attend(h, s_src, s_dst, score=None):
            torch.manual_seed(1)
            return hetkern.attention(adjacency, h, s_src, s_dst, dropout=0.3, edge_score=score, backend=backend)

        return with_gradients(attend, inputs, grad)

    for got, want in zip(results(table), results(listed), strict=True):
        assert_near(got, want, 1e-6, 1e-7)


def test_it_answers_as_the_listed_edges_do():
    table, listed = both(TABLES["ragged"])
    for same in table, pickle.loads(pickle.dumps(table)), tree_map(torch.clone, table):
        assert repr(same) == repr(listed) and torch.equal(same.degrees(), listed.degrees())
        assert torch.equal(same.edge_index(), listed.edge_index())
        assert torch.equal(same.select([3, 0]).edge_index(), listed.select([3, 0]).edge_index())


@pytest.mark.parametrize("backend", usable())
def test_a_table_without_rows(backend):
    h = torch.randn(5, 2, 8, device=device_of(backend), requires_grad=True)
    adjacency = TableAdjacency(h.new_empty(0, 3, dtype=torch.int32), 5)
    out = hetkern.attention(adjacency, h, h.new_zeros(5, 2), h.new_zeros(0, 2), backend=backend)
    assert out.shape == (0, 2, 8) and not torch.autograd.grad(out.sum(), h)[0].any()


@pytest.mark.parametrize("rows", [[[4, 1, -1]], [[4], [-1]]], ids=["same width", "other width"])
def test_block_diagonal(rows):
    tables, listed = zip(both(TABLES["ragged"]), both(rows), strict=True)
    joined, expected = TableAdjacency.block_diagonal(tables), Adjacency.block_diagonal(listed)
    assert joined.size == expected.size and torch.equal(joined.edge_index(), expected.edge_index())
