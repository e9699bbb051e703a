import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint

from hetkern.backend import backends
from hetkern.pyg import projection
from tests.pyg.support import COUNTS, METADATA, accelerated, assert_same, random_edges, random_inputs
from tests.support import assert_near

pytestmark = pytest.mark.skipif("cpu" not in backends(), reason="needs the CPU library")


@pytest.fixture(autouse=True)
def sparse_calls(monkeypatch):
    seen, project = [], projection.project
    monkeypatch.setattr(projection, "project", lambda *arguments: seen.append(1) or project(*arguments))
    monkeypatch.setattr(projection, "_FEWEST_NODES", 0)
    monkeypatch.setattr(projection, "_FEWEST_ELEMENTS", 0)
    return seen


def words(nodes):
    return torch.randn(nodes, 300) * (torch.rand(nodes, 300) < 0.02)


def derivatives(conv, embed):
    """The embeddings, and the first and second derivatives of a loss."""
    out, parameters = embed(conv), list(conv.parameters())
    slopes = torch.autograd.grad(out.square().sum(), parameters, create_graph=True, allow_unused=True)
    penalty = sum(slope.square().sum() for slope in slopes if slope is not None)
    first = torch.autograd.grad(out.sum(), parameters, retain_graph=True, allow_unused=True)
    return out, *first, *torch.autograd.grad(penalty, parameters, allow_unused=True)


def test_han_equals_pyg_and_leaves_an_ignored_type_without_gradients(sparse_calls):
    theirs, edges = pyg.HANConv(300, 32, METADATA, heads=2), random_inputs(device="cpu")[1]
    x = {kind: words(count) for kind, count in COUNTS.items()}
    assert_same(*(derivatives(conv, lambda conv: conv(x, edges)["a"]) for conv in (accelerated(theirs), theirs)))
    assert len(sparse_calls) == len(x)


def test_gat_equals_pyg_and_sees_an_edit(sparse_calls):
    theirs, x, edges = pyg.GATConv(300, 16, heads=2), words(9), random_edges(9, 9, 30, "cpu")
    ours = accelerated(theirs)
    for column in 5, 299:
        x.numpy()[3, column] = 7
        assert_same(*(derivatives(conv, lambda conv: conv(x, edges)) for conv in (ours, theirs)))
    assert len(sparse_calls) == 2


def test_the_gradient_can_be_viewed_flat(sparse_calls):
    linear = torch.nn.Linear(300, 32)
    assert torch.autograd.grad(projection.projected(linear, words(9)).sum(), linear.weight)[0].is_contiguous()
    assert sparse_calls


def test_a_lazy_layer_starts_as_pyg_even_in_a_checkpoint(sparse_calls):
    def gradients(conv):
        torch.manual_seed(0)
        checkpoint(conv, x, edges, use_reentrant=False).square().sum().backward()
        return [parameter.grad for parameter in conv.parameters()]

    theirs, x, edges = pyg.GATConv(-1, 16, heads=2), words(9), random_edges(9, 9, 30, "cpu")
    assert_same(gradients(accelerated(theirs)), gradients(theirs))
    assert len(sparse_calls) == 2


def test_other_projections_are_called(sparse_calls):
    linear, x = torch.nn.Linear(300, 32), words(9)
    hooked, patched = copy.deepcopy(linear), copy.deepcopy(linear)
    hooked.register_forward_hook(lambda module, inputs, out: 2 * out)
    patched.forward = torch.neg
    cases = (hooked, x), (patched, x), (linear, x + 1), (linear, x.to_sparse()), (linear, x.clone().requires_grad_())
    for module, rows in cases:
        assert_near(projection.projected(module, rows), module(rows), 1e-6)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, out: 2 * out):
        assert_near(projection.projected(linear, x), linear(x), 1e-6)
    with torch.autocast("cpu"):
        assert projection.projected(linear, x).dtype == torch.bfloat16
    assert not sparse_calls
