import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hetkern import HeteroGraph
from hetkern.content import ContentRecipe, FeatureMap, neighbour_mean, spread
from hetkern.sampling import WalkGraph
from tests.support import DEVICES, assert_near


@pytest.mark.parametrize("device", DEVICES)
@given(a=st.integers(1, 6), b=st.integers(1, 6), density=st.floats(0, 1))
def test_neighbour_means_equal_dense_products(device, a, b, density):
    torch.manual_seed(0)
    ab, ba, aa = (torch.rand(shape) < density for shape in ((a, b), (b, a), (a, a)))
    edges = {("a", "r", "b"): ab.nonzero().T, ("b", "s", "a"): ba.nonzero().T, ("a", "t", "a"): aa.nonzero().T}
    walker = WalkGraph(HeteroGraph({"a": a, "none": 0, "b": b}, edges), device)
    joined = {("a", "b"): ab | ba.T, ("b", "a"): ab.T | ba, ("a", "a"): aa | aa.T, ("b", "none"): torch.zeros(b, 0)}
    for (kind, source), matrix in joined.items():
        values = torch.randn(matrix.shape[1], 3, device=device)
        want = matrix.double() @ values.cpu().double() / matrix.sum(1, keepdim=True).clamp(min=1)
        assert_near(neighbour_mean(walker, values, source, kind), want, 1e-6, 1e-7)


@pytest.mark.parametrize("device", DEVICES)
def test_values_spread_from_known_nodes_hop_by_hop(device):
    walker = WalkGraph(HeteroGraph({"a": 6}, {("a", "r", "a"): [[0, 1, 2, 3], [2, 2, 3, 4]]}), device)
    values, known = torch.tensor([[2.0], [4], [9], [9], [9], [9]]), torch.arange(6) < 2
    assert spread(walker, values, known, hops=2).flatten().tolist() == [2, 4, 3, 3, 9, 9]
    assert known.sum() == 2 and values[2] == 9


@pytest.mark.parametrize("form", [torch.Tensor.clone, torch.Tensor.to_sparse_csr, torch.Tensor.half])
def test_narrow_features_are_standardised_whatever_their_units(form):
    x = torch.randn(200, 3) * torch.tensor([1e3, 1e-2, 0]) + torch.tensor([2000, 0, 7])
    out = FeatureMap.fit(form(x), 3)(form(x))
    assert_near(out[:, :2], ((x - x.mean(0)) / x.std(0, correction=0))[:, :2], 2e-3)
    assert not out[:, 2].any()


@pytest.mark.parametrize("sparse", [False, True])
def test_wide_features_of_low_rank_keep_their_distances(sparse):
    x = torch.randn(60, 4) @ torch.randn(4, 50)
    given = x.to_sparse_csr() if sparse else x
    out = FeatureMap.fit(given, 6)(given)
    assert out.shape == (60, 6) and out.square().mean() == pytest.approx(1, rel=1e-4)
    assert_near(torch.pdist(out) / torch.pdist(out).mean(), torch.pdist(x) / torch.pdist(x).mean(), 1e-4)


def test_features_that_never_vary_give_zeros():
    for x in torch.zeros(5, 9).to_sparse_csr(), torch.ones(5, 9), torch.ones(1, 2):
        assert not FeatureMap.fit(x, 4)(x).any()


def papers():
    edges = {("author", "writes", "paper"): [[0, 0, 1], [0, 1, 1]], ("paper", "in", "venue"): [[0, 1], [0, 0]]}
    return HeteroGraph({"author": 3, "paper": 2, "venue": 1}, edges, x={"paper": torch.randn(2, 3)})


def test_the_items_are_the_papers():
    graph = papers()
    recipe = ContentRecipe.fit(graph, WalkGraph(graph), dim=4)
    items = recipe.items(graph, WalkGraph(graph))
    assert recipe.widths == {"author": [4, 3], "paper": [4, 3, 4, 4], "venue": [4, 3]}
    assert recipe.widths == {kind: [item.shape[1] for item in own] for kind, own in items.items()}
    walks, text = recipe.walks, recipe.features["paper"](graph.x["paper"])
    authors = torch.stack([walks["author"][0], walks["author"][:2].mean(0)])
    torch.testing.assert_close(items["paper"], [walks["paper"], text, authors, walks["venue"].expand(2, 4)])
    torch.testing.assert_close(items["author"][1], torch.stack([text.mean(0), text[1], torch.zeros(3)]))
    assert not items["author"][0][2].any()
    again = ContentRecipe.from_tensors(recipe.tensors(), recipe.adjacent)
    torch.testing.assert_close(again.items(graph, WalkGraph(graph)), items)


@pytest.mark.parametrize(("x", "message"), [({}, "'paper' had features"), ({"paper": [[1], [2]]}, "'paper'.* 3 wide")])
def test_other_features_than_in_training_are_refused(x, message):
    graph = papers()
    with pytest.raises(ValueError, match=message):
        ContentRecipe.fit(graph, WalkGraph(graph), dim=4).items(dataclasses.replace(graph, x=x), WalkGraph(graph))
