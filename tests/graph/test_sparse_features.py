import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hetkern.graph.sparse_features import SparseFeatures, compact
from hetkern.ops.project import project


def dense(x):
    return project(x, torch.eye(x.shape[1])[None])[0]


@pytest.mark.parametrize("rows", [slice(None), slice(2, 5), slice(4, 2), slice(-2, 99)])
def test_slices(rows):
    x = torch.randn(6, 4).relu()
    assert torch.equal(dense(SparseFeatures(x)[rows]), x[rows])


def test_later_edits_of_the_tensor_do_not_reach_the_copy():
    x = torch.eye(3).to_sparse_csr()
    features = SparseFeatures(x)
    x.values().zero_()
    x.col_indices().fill_(99)
    assert torch.equal(dense(features), torch.eye(3))


def test_only_wide_constant_and_nearly_empty_matrices_become_sparse():
    assert isinstance(compact(torch.eye(300)), SparseFeatures)
    for x in torch.eye(30), torch.ones(300, 300), torch.eye(300, requires_grad=True):
        assert compact(x) is x


@given(nodes=st.sampled_from([40, 1, 0, 700]), width=st.sampled_from([256, 257, 287, 1000]), first=st.integers(0, 1))
def test_a_scan_finds_every_entry(nodes, width, first):
    torch.manual_seed(0)
    x = (torch.randn(nodes + first, width) * (torch.rand(nodes + first, width) < 0.01))[first:]
    x[-1:, -1], x[:1, 0], x[:1, 31] = torch.nan, 1e-42, -torch.inf
    found, want = compact(x).by_node, SparseFeatures(x).by_node
    torch.testing.assert_close(found, want, rtol=0, atol=0, equal_nan=True)


def test_features_that_are_dense_between_the_sampled_nodes_stay_dense():
    x = torch.ones(320, 300)
    x[::21] = 0
    assert compact(x) is x


@pytest.mark.parametrize(
    ("indptr", "columns", "error"),
    [([0, 1, 2], [0, 3], IndexError), ([0, 1, 2], [-1, 0], IndexError), ([0, 3, 2], [0, 1], ValueError)],
)
def test_a_broken_matrix_is_refused(indptr, columns, error):
    with pytest.raises(error, match="sparse features"):
        SparseFeatures(torch.sparse_csr_tensor(indptr, columns, [1.0, 1.0], (2, 3), check_invariants=False))


def test_moves_as_dense_features_do():
    features = SparseFeatures(torch.eye(3))
    assert features.to("cpu") is features
    moved = features.to("meta")
    assert moved.shape == (3, 3)
    assert all(part.device == moved.device == torch.device("meta") for part in moved.by_node)
