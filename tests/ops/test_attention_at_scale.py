"""Graphs large enough for every path of the schedule, the sort and the scan, and for offsets past 2^31."""

import pytest
import torch

import hetkern
from hetkern import Adjacency
from hetkern.backend import device_for
from hetkern.graph.schedule import Tiles
from tests.ops import attention_cases as cases
from tests.support import DEVICES, device_of, huge, needs_gpu, usable, with_gradients

NATIVE = [name for name in usable("triton", "cuda", "cpu") if name == "cpu" or device_of(name) == "cuda"]


def assert_like_float64(backend, adjacency, inputs, **options):
    """Against the plain torch twin in float64, which the small tests hold against the reference."""
    grad, device = cases.random_grad(adjacency, inputs[0]), device_of(backend)
    torch.manual_seed(1)
    got = cases.run(backend, adjacency, inputs, grad, **options)
    torch.manual_seed(1)
    exact = [x.to(device).double().requires_grad_() for x in inputs]
    want = with_gradients(lambda *x: hetkern.attention(adjacency.to(device), *x, **options), exact, grad)
    cases.assert_all_near(got, want)


@pytest.mark.usefixtures("always_scan")
@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_large_bicliques_and_skewed_rows(backend, dropout):
    src, dst = torch.randperm(9000), torch.randperm(9000)
    blocks = [(src[:8500], dst[:5]), (src[8500:8505], dst[:8500]), (src[8600:8800], dst[100:300])]
    explicit = (torch.rand(2, 30_000) ** 4 * 9000).long()
    adjacency, _ = cases.from_blocks(blocks, explicit, (9000, 9000), distinct=False)
    assert_like_float64(backend, adjacency, cases.random_inputs(adjacency, 3, 8), dropout=dropout)


@pytest.mark.usefixtures("always_scan")
@pytest.mark.parametrize("backend", usable("triton"))
def test_buckets_and_all_pairs_give_the_same_bits(backend, monkeypatch):
    adjacency, _ = cases.bicliques()
    h, s_src, s_dst = cases.random_inputs(adjacency)
    problem = backend, adjacency, [h, (4 * s_src).round(), s_dst], cases.random_grad(adjacency, h)
    ranked = cases.run(*problem)
    monkeypatch.setattr("hetkern.kernels.biclique_sort.MOST_COMPARISONS", 0)
    assert all(map(torch.equal, cases.run(*problem), ranked))


@pytest.mark.parametrize("backend", usable("triton"))
def test_samples_of_samples_sort_each_biclique(backend, monkeypatch):
    from hetkern.kernels import biclique_sort

    monkeypatch.setattr(biclique_sort, "MOST_COMPARISONS", 0)
    device, sizes = device_for(backend), [1, 700, 17, 64]
    nodes = torch.randint(300, (sum(sizes),), dtype=torch.int32)
    scores = torch.stack([torch.randn(300), torch.tensor([1, -torch.inf, torch.inf])[torch.randint(3, (300,))]], 1)
    keys = biclique_sort.sorted_keys(Tiles(nodes.to(device), torch.tensor(sizes, device=device)), scores.to(device))
    want = [at[scores[nodes[at]].argsort(dim=0, stable=True)] for at in torch.arange(len(nodes)).split(sizes)]
    assert keys.int().tolist() == torch.cat(want).T.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_scratch_does_not_grow_with_a_huge_row(device):
    count = 4_000_000
    indptr, indices = torch.tensor([0, count], device=device), torch.zeros(count, dtype=torch.int32, device=device)
    assert Adjacency.from_csr(indptr, indices, (1, 1)).layout.by_dst.walk.slots <= count**0.5


@needs_gpu
@pytest.mark.parametrize("backend", usable("triton", "cuda"))
def test_memory_does_not_grow_over_10000_steps(backend):
    adjacency = cases.hubs()[0].to("cuda")
    inputs = [x.cuda().requires_grad_() for x in cases.random_inputs(adjacency)]
    held = []
    for steps in 10, 10_000:
        for _ in range(steps):
            hetkern.attention(adjacency, *inputs, dropout=0.5, backend=backend).sum().backward()
        held.append(torch.cuda.memory_allocated())
    assert held[1] <= held[0]


def assert_last_rows_right(backend, adjacency, h):
    """Only the last destinations get a gradient, so the small graph of those rows gives every expected value."""
    device, heads = h.device, h.shape[1]
    inputs = [h.requires_grad_(), *(torch.randn(n, heads, device=device, requires_grad=True) for n in adjacency.size)]
    rows = torch.arange(adjacency.num_dst - 3, adjacency.num_dst, device=device)
    grad = h.new_zeros(adjacency.num_dst, *h.shape[1:])
    grad[rows] = torch.randn_like(grad[rows])
    out, d_h, d_src, d_dst = with_gradients(lambda *x: hetkern.attention(adjacency, *x, backend=backend), inputs, grad)
    src, dst = adjacency.select(rows).edge_index()
    sources, src = src.unique(return_inverse=True)
    small = [x.detach()[ids].cpu() for x, ids in zip(inputs, (sources, sources, rows), strict=True)]
    want = cases.expected(torch.stack([src, dst]).cpu(), small, grad[rows])
    cases.assert_all_near([out[rows], d_h[sources], d_src[sources], d_dst[rows]], want)


@huge
@pytest.mark.parametrize("backend", NATIVE)
def test_past_2_to_the_31_edges(backend):
    device, nodes, degree = device_of(backend), 1_100_000, 2000
    indices = torch.randint(nodes, (nodes * degree,), dtype=torch.int32, device=device)
    indices[-1] = nodes - 1
    adjacency = Adjacency.from_csr(torch.arange(nodes + 1, device=device) * degree, indices, (nodes, nodes))
    del indices
    assert adjacency.num_edges > 2**31
    assert_last_rows_right(backend, adjacency, torch.randn(nodes, 1, 8, device=device))


@huge
@pytest.mark.parametrize("backend", NATIVE)
def test_past_2_to_the_31_elements(backend):
    device, nodes = device_of(backend), 8_500_000
    ids = torch.arange(nodes, device=device)
    edge_index = torch.stack([torch.cat([ids, ids.roll(2), ids[-900:]]), torch.cat([ids, ids, ids[-1:].repeat(900)])])
    h = torch.empty(nodes, 4, 64, device=device).uniform_(-2, 2)
    assert h.numel() > 2**31
    assert_last_rows_right(backend, Adjacency.from_edge_index(edge_index, (nodes, nodes)), h)
