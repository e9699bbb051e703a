import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hetkern
from hetkern.graph.memory import MetapathTooLargeError
from tests.ops import attention_cases as cases
from tests.ops.dense_cases import assert_matches
from tests.support import assert_near, device_of, usable

pytestmark = pytest.mark.parametrize("backend", usable("cpu", "torch"))


def weights(backend, adjacency, s_src, s_dst, edge_score=None, edge_weight=None, **options):
    torch.manual_seed(1)
    h, adjacency = s_src.new_ones(*s_src.shape, 1), adjacency.to(device_of(backend))
    options |= {"edge_score": edge_score, "edge_weight": edge_weight, "backend": backend}
    return hetkern.attention(adjacency, h, s_src, s_dst, return_weights=True, **options)[1]


def reference(edge_index, s_src, s_dst, edge_score=0, edge_weight=1, slope=0.2):
    """One softmax for each destination."""
    src, dst = edge_index
    x = s_src[src] + s_dst[dst] + edge_score
    score = torch.where(x > 0, x, slope * x)
    alpha = score.clone()
    for i in dst.unique():
        alpha[dst == i] = score[dst == i].softmax(0)
    return alpha * edge_weight


def scores(adjacency, heads, term_heads=0):
    terms = torch.randn(2, adjacency.num_edges, term_heads) if term_heads else ()
    return [torch.randn(adjacency.num_src, heads), torch.randn(adjacency.num_dst, heads), *terms]


def check(backend, adjacency, inputs, slope=0.2, **options):
    assert_matches(
        lambda *x: [weights(backend, adjacency, *x, negative_slope=slope)],
        lambda *x: [reference(adjacency.edge_index().cpu(), *x, slope=slope)],
        inputs,
        backend,
        **options,
    )


@pytest.mark.parametrize(("heads", "term_heads"), [(1, 0), (3, 3), (8, 0), (8, 1), (19, 19)])
@pytest.mark.parametrize("make", cases.GRAPHS)
def test_matches_float64(backend, make, heads, term_heads):
    adjacency, _ = make()
    check(backend, adjacency, scores(adjacency, heads, term_heads))


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"order": 2}], ids=["half", "second derivatives"])
def test_half_precision_and_second_derivatives(backend, options):
    adjacency, _ = cases.sparse()
    check(backend, adjacency, scores(adjacency, 3, 3), **options)


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 40), st.integers(1, 10), st.sampled_from([-0.5, 0, 0.2, 2]))
def test_random_graphs(backend, num_src, num_dst, count, heads, slope):
    torch.manual_seed(count)
    adjacency, _ = cases.from_edges(cases.random_edges(num_src, num_dst, count), (num_src, num_dst))
    check(backend, adjacency, scores(adjacency, heads, heads), slope)


@pytest.mark.parametrize("by", ["edge", "source"])
@pytest.mark.parametrize("make", [cases.sparse, cases.bicliques, cases.instances])
def test_dropout_is_that_of_the_output(backend, make, by):
    adjacency, options = make()[0], {"dropout": 0.6, "dropout_by": by}
    inputs, device = scores(adjacency, 11, 11), device_of(backend)
    kept = weights(backend, adjacency, *(torch.zeros_like(x, device=device) for x in inputs[:2]), **options).cpu() > 0
    assert 0.3 < kept.float().mean() < 0.5
    assert_matches(
        lambda *x: [weights(backend, adjacency, *x, **options)],
        lambda *x: [reference(adjacency.edge_index(), *x) * kept / 0.4],
        inputs,
        backend,
    )
    h, s_src, s_dst = (x.to(device) for x in cases.random_inputs(adjacency, 11, 2))
    out, alpha = hetkern.attention(
        adjacency.to(device), h, s_src, s_dst, backend=backend, return_weights=True, **options
    )
    src, dst = adjacency.edge_index().to(device)
    assert_near(out, torch.zeros_like(out).index_add_(0, dst, alpha[..., None] * h[src]), 1e-5)


def test_a_mask_gives_zeros_and_a_nan_stays_in_its_rows(backend):
    adjacency, _ = cases.from_edges(torch.tensor([[0, 1, 0, 2, 1, 1, 3], [0, 0, 1, 2, 2, 3, 3]]), (4, 4))
    s_src = torch.tensor([[-torch.inf], [1e4], [torch.nan], [1e4]], device=device_of(backend))
    want = torch.tensor([0, 1, 0, torch.nan, torch.nan, 0.5, 0.5])
    got = weights(backend, adjacency, s_src, torch.zeros_like(s_src))
    torch.testing.assert_close(got.cpu().flatten(), want, equal_nan=True)


def test_a_long_row_sums_to_one(backend):
    count = 300_000
    adjacency, _ = cases.from_edges(torch.stack([torch.arange(count), torch.zeros(count).long()]), (count, 1))
    s_src = torch.full((count, 1), 0.3, device=device_of(backend))
    s_src[0] = 1
    assert weights(backend, adjacency, s_src, s_src[:1]).double().sum().item() == pytest.approx(1, abs=1e-6)


def test_the_result_may_be_edited_in_place(backend):
    adjacency, _ = cases.sparse()
    assert_matches(
        lambda *x: [weights(backend, adjacency, *x).mul_(2)],
        lambda *x: [reference(adjacency.edge_index(), *x) * 2],
        scores(adjacency, 2),
        backend,
    )


def test_more_edges_than_memory_holds_are_refused(backend, monkeypatch):
    monkeypatch.setattr("hetkern.graph.layout.available_bytes", lambda _: 1 << 20)
    nodes = torch.arange(4000)
    adjacency, _ = cases.from_blocks([(nodes, nodes)], cases.random_edges(1, 1, 0), (4000, 4000), distinct=True)
    with pytest.raises(MetapathTooLargeError, match="16,000,000 edges"):
        weights(backend, adjacency, *(x.to(device_of(backend)) for x in scores(adjacency, 1)))
