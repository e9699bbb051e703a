import dataclasses

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from hetkern import HeteroGraph
from tests.support import DEVICES

R = ("a", "r", "b")
NAN = float("nan")


def make(**changes):
    return HeteroGraph(
        **{"num_nodes": {"a": 3, "b": 2}, "edges": {R: [[0, 2], [1, 0]]}, "y": {"a": [0, 1, -1]}} | changes
    )


@pytest.mark.parametrize("device", DEVICES)
@given(pairs=st.lists(st.tuples(st.sampled_from([0, 1, 5, 2**31 - 2]), st.sampled_from([0, 3, 2**31 - 2]))))
def test_a_relation_is_a_sorted_set(device, pairs):
    edges = torch.tensor(pairs, dtype=torch.int64, device=device).reshape(-1, 2).T
    before = edges.clone()
    stored = HeteroGraph({"a": 2**31 - 1, "b": 2**31 - 1}, {R: edges}).edges[R]
    assert stored.dtype == torch.int64 and stored.is_contiguous() and stored.device == edges.device
    assert list(map(tuple, stored.T.tolist())) == sorted(set(pairs))
    assert torch.equal(edges, before)


@pytest.mark.parametrize(
    "form", [scipy.sparse.csr_array, scipy.sparse.coo_matrix, lambda m: torch.tensor(m).to_sparse()]
)
def test_sparse_matrices_give_relations_and_features(form):
    matrix = np.array([[0, 2.0], [0, 0], [3, 0]])
    graph = make(edges={R: form(matrix)}, x={"a": form(matrix)})
    assert graph.edges[R].tolist() == [[0, 2], [1, 0]]
    assert graph.x["a"].is_sparse_csr and graph.x["a"].dtype == torch.float32
    assert graph.x["a"].to_dense().tolist() == matrix.tolist()


def test_a_stored_zero_is_no_edge():
    matrix = scipy.sparse.coo_array(([0, 1], ([0, 1], [0, 1])), (3, 2))
    assert make(edges={R: matrix}).edges[R].tolist() == [[1], [1]]


def test_masks_names_and_a_column_of_labels():
    masks = [True, False, False], [False, False, False], [False, True, False]
    graph = make(y={"a": [[0.0], [2.0], [-1.0]]}, splits={"s": masks}, ids={"b": np.array([7, 8])})
    assert [part.tolist() for part in graph.splits["s"]] == [[0], [], [1]]
    assert graph.labelled_type == "a" and graph.labelled("a").tolist() == [True, True, False]
    assert graph.class_names("a") == graph.node_names("a").tolist() == ["0", "1", "2"]
    assert graph.node_names("b").tolist() == ["7", "8"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dense_features_are_not_copied(dtype):
    x = torch.ones(3, 2, dtype=dtype)
    assert make(x={"a": x}).x["a"].data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_nodes": {"a": -1, "b": 2}}, "from 0 to"),
        ({"num_nodes": {"a": 3.0, "b": 2}}, "must be an integer"),
        ({"num_nodes": {"a": 3, "b": 2, "": 1}}, "printable"),
        ({"edges": {R: [[0], [2]]}}, "a destination in relation a/r/b is out of range: got 2 for 2"),
        ({"edges": {R: [[-1], [0]]}}, "a source .* got -1"),
        ({"edges": {R: [[0, 1], [0, 1], [0, 1]]}}, r"shape \[2, edges\]"),
        ({"edges": {R: [[0.5], [1]]}}, "integer dtype"),
        ({"edges": {R: scipy.sparse.eye(2)}}, r"as a matrix, must have shape \[3, 2\]"),
        ({"edges": {("a", "r", "c"): [[0], [0]]}}, "node type 'c'"),
        ({"edges": {"r": [[0], [0]]}}, "a key of edges"),
        ({"x": {"a": np.ones((2, 4))}}, r"x\['a'\] must have shape \[3,"),
        ({"x": {"a": [[0, 0], [0, 0], [0, NAN]]}}, "NaN at node 2, column 1"),
        ({"x": {"a": scipy.sparse.csr_array([[1, 0], [0, 0], [0, NAN]])}}, "NaN at node 2, column 1"),
        ({"x": {"a": np.full((3, 1), 1e300)}}, "infinite in float32"),
        ({"x": {"a": [["1"], ["2"], ["3"]]}}, "must hold numbers"),
        ({"y": {"a": [0, 1]}}, r"shape \[3\]"),
        ({"y": {"a": [0, 1, -2]}}, "holds -2 at node 2"),
        ({"y": {"a": [0, 1, 2**30]}}, "a class below"),
        ({"y": {"a": [0, 1, NAN]}}, "whole numbers"),
        ({"y": {"a": [[0, 1], [1, -1], [-1, -1]]}}, "at node 1"),
        ({"classes": {"a": ["only"]}}, "a class below 1"),
        ({"splits": {"s": ([0], [1], [0])}}, "node 0 is in train and in test"),
        ({"splits": {"s": ([0, 0], [1], [])}}, "node 0 is in train and in train"),
        ({"splits": {"s": ([0], [1], [2])}}, "node 2, which has no label"),
        ({"splits": {"s": ([0], [1], [3])}}, "out of range"),
        ({"splits": {"s": ([0], [1], [])}, "y": {}}, "labels for one node type"),
        ({"ids": {"a": ["x", "y", "x"]}}, "'x' more than once"),
        ({"ids": {"a": ["x"]}}, "must name 3 nodes"),
    ],
)
def test_bad_fields_are_named(changes, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        make(**changes)


def test_replace_checks_again():
    with pytest.raises(IndexError):
        dataclasses.replace(make(), num_nodes={"a": 3, "b": 1})


@pytest.mark.parametrize("device", [*DEVICES, "meta"])
def test_to_moves_a_copy(device):
    graph = make(x={"a": torch.ones(3, 2)}, splits={"s": ([0], [1], [])})
    moved = graph.to(device)
    tensors = moved.edges[R], moved.x["a"], moved.y["a"], *moved.splits["s"]
    assert {tensor.device.type for tensor in tensors} == {moved.device.type} == {device}
    assert graph.device.type == graph.splits["s"].train.device.type == "cpu"


def test_repr():
    assert repr(make(x={"b": torch.ones(2, 5)}, splits={"s": ([0], [1], [])})).splitlines() == [
        "HeteroGraph on cpu",
        "  a: 3 nodes, 2 labelled, 2 classes",
        "  b: 2 nodes, 5 features",
        "  a/r/b: 2 edges",
        "  split s: 1 train, 1 val, 0 test",
    ]
