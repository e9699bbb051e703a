import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern.graph.sparse_features import SparseFeatures
from hetkern.ops.project import project
from tests.ops.dense_cases import assert_matches, each_backend
from tests.support import assert_near, device_of, threads, usable


def masks(nodes, features, copies, dropout, device):
    """The factors [copies, nodes, features] that seed 5 gives, read off the plain op through an identity."""
    torch.manual_seed(5)
    weight = torch.eye(features, device=device).expand(copies, -1, -1)
    return project(torch.ones(nodes, features, device=device), weight, None, dropout, "torch").cpu().double()


def check(backend, x, copies, width, dropout, sparse, dtype=torch.float32, order=1):
    device, x = device_of(backend), x.to(dtype)
    factors = masks(*x.shape, copies, dropout, device)

    def op(weight, bias, own=None):
        torch.manual_seed(5)
        return [project(SparseFeatures(x.to(device)) if sparse else own, weight.mT, bias, dropout, backend)]

    def reference(weight, bias, own=None):
        return [torch.einsum("cnf,cwf->cnw", factors * (x.double() if sparse else own), weight) + bias[:, None]]

    tensors = [torch.randn(copies, width, x.shape[1]), torch.randn(copies, width), *([] if sparse else [x])]
    assert_matches(op, reference, tensors, backend, dtype, order)


@each_backend
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("shape", "copies", "width", "dropout"), [((135, 20), 2, 64, 0.6), ((9, 33), 1, 131, 0.0)])
def test_matches_float64(backend, sparse, shape, copies, width, dropout):
    check(backend, torch.randn(shape) * (torch.rand(shape) < 0.3), copies, width, dropout, sparse)


@each_backend
def test_many_features_of_few_nodes(backend):
    check(backend, torch.randn(5, 600), 1, 16, 0.5, sparse=False)


@pytest.mark.parametrize("backend", usable("cpu"))
@pytest.mark.parametrize(("sparse", "dropout"), [(False, 0.0), (False, 0.5), (True, 0.5)])
def test_many_nodes_on_several_threads(backend, sparse, dropout):
    with threads(3):
        check(backend, torch.randn(1100, 5), 2, 75, dropout, sparse)


@each_backend
def test_a_feature_that_every_node_has(backend):
    x = torch.randn(140, 4) * torch.tensor([1.0, 0.0, 1.0, 0.0])
    x[3:, 2] = 0
    check(backend, x, 1, 16, 0.5, sparse=True)


@each_backend
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(backend, sparse, dtype):
    check(backend, torch.randn(6, 5), 2, 16, 0.5, sparse, dtype)


@each_backend
@pytest.mark.parametrize("sparse", [False, True])
def test_second_derivatives(backend, sparse):
    def op(weight, backend=backend):
        own = x.to(weight)
        return [project(SparseFeatures(own) if sparse else own, weight, None, 0.0, backend).sin()]

    x = torch.randn(6, 5)
    assert_matches(op, lambda weight: [(x.double() @ weight).sin()], [torch.randn(2, 5, 3)], backend, order=2)


@settings(max_examples=20)
@given(st.integers(0, 9), st.integers(1, 9), st.integers(1, 3), st.sampled_from([0.0, 0.3, 1.0]), st.booleans())
def test_any_shape(nodes, features, copies, dropout, sparse):
    for backend in usable("cpu", "torch"):
        check(backend, torch.randn(nodes, features).relu(), copies, 3, dropout, sparse)


def test_masks_have_the_rate_and_are_independent():
    kept = masks(300, 200, 2, 0.6, "cpu")
    assert kept.unique().tolist() == [0, 2.5]
    kept = (kept > 0).double()
    assert abs(kept.mean() - 0.4) < 0.01
    for one, other in (kept[0], kept[1]), (kept[:, 1:], kept[:, :-1]), (kept[..., 1:], kept[..., :-1]):
        assert abs((one * other).mean() - 0.16) < 0.01
    x, weight = torch.ones(9, 9), torch.eye(9)[None]
    assert not torch.equal(project(x, weight, None, 0.5), project(x, weight, None, 0.5))


@each_backend
@pytest.mark.parametrize("layout", ["to_dense", "to_sparse_csr", "to_sparse_coo", "to_sparse_csc"])
def test_layouts_under_autocast(backend, layout):
    device = device_of(backend)
    x, weight = torch.randn(6, 5, device=device).relu(), torch.randn(1, 5, 4, device=device)
    with torch.autocast(device, torch.float16):
        out = project(getattr(x, layout)(), weight, backend=backend)
    assert out.dtype == torch.float16
    assert_near(out, x @ weight, 2e-3)


def test_bad_arguments_are_named():
    x, weight = torch.randn(6, 5), torch.randn(2, 5, 4)
    with pytest.raises(ValueError, match=r"weight must have shape \[copies, 4, width\]"):
        project(x[:, :4], weight)
    with pytest.raises(ValueError, match="bias must have shape"):
        project(x, weight, torch.zeros(4))
    with pytest.raises(TypeError, match="dtype of the weights"):
        project(x.double(), weight)
    with pytest.raises(ValueError, match="dropout"):
        project(x, weight, dropout=1.5)
    with pytest.raises(ValueError, match="backend must be one of"):
        project(x, weight, backend="fast")
