"""Awkward graphs, and the float64 reference that every backend is held against."""

import torch

import hetkern
from hetkern import Adjacency
from hetkern.graph.layout import Bicliques, Layout
from tests.support import assert_near, device_of, with_gradients

NAMES = "out", "d_h", "d_s_src", "d_s_dst", "d_edge_score", "d_edge_weight"


def reference(edge_index, h, s_src, s_dst, edge_score=None, edge_weight=None, slope=0.2):
    """One softmax for each destination."""
    rows = []
    for i in range(len(s_dst)):
        edges = (edge_index[1] == i).nonzero().flatten()
        j = edge_index[0, edges]
        x = s_src[j] + s_dst[i] + (0 if edge_score is None else edge_score[edges])
        score = torch.where(x > 0, x, slope * x)
        masked = (score == -torch.inf).all(0)
        alpha = score.masked_fill(masked, 0).softmax(0) * ~masked
        rows.append(torch.einsum("jh,jhd->hd", alpha * (1 if edge_weight is None else edge_weight[edges]), h[j]))
    return torch.stack(rows)


def random_edges(num_src, num_dst, count):
    return torch.stack([torch.randint(num_src, (count,)), torch.randint(num_dst, (count,))])


def from_edges(edge_index, size):
    return Adjacency.from_edge_index(edge_index, size), edge_index


def from_blocks(blocks, explicit, size, distinct):
    """An adjacency of the bicliques [(sources, destinations), ...] and explicit edges, with all its edges."""

    def packed(lists):
        return torch.tensor([0, *map(len, lists)]).cumsum(0), torch.cat(lists).int()

    plain = Adjacency.from_edge_index(explicit, size).layout
    sources, destinations = zip(*blocks, strict=True)
    bicliques = Bicliques(*packed(sources), *packed(destinations))
    layout = Layout(size[0], plain.indptr, plain.indices, bicliques, distinct=distinct)
    return Adjacency(layout), torch.cat([explicit, *(torch.cartesian_prod(*block).T for block in blocks)], 1)


def sparse():
    """Bipartite, with empty rows, unused sources and parallel edges."""
    edges = random_edges(17, 9, 60)
    return from_edges(torch.cat([edges, edges[:, :7], edges[:, :2]], 1), (20, 12))


def hubs():
    """One destination and one source with enough edges to be cut into segments."""
    into, out_of = random_edges(40, 1, 530), random_edges(1, 11, 520)
    return from_edges(torch.cat([into, out_of, random_edges(40, 11, 30)], 1), (40, 12))


def bicliques():
    """Disjoint blocks, one of several tiles on each side, and rows in no block, one block or two."""
    src, dst = torch.randperm(150), torch.randperm(14)
    blocks = [(src[:140], dst[:4]), (src[140:145], dst[2:8]), (src[:3], dst[8:9]), (src[5:6], dst[4:6])]
    explicit = torch.stack([src[[146, 147, 147, 0]], dst[[0, 0, 10, 11]]])
    return from_blocks(blocks, explicit, (150, 14), distinct=True)


def wide_biclique():
    src, dst = torch.randperm(6), torch.randperm(150)
    return from_blocks([(src[:3], dst[:140]), (src[3:5], dst[130:])], random_edges(1, 1, 0), (6, 150), True)


def instances():
    """Blocks that overlap each other and the explicit edges, with repeated members."""
    blocks = [(torch.randint(9, (n,)), torch.randint(7, (m,))) for n, m in [(8, 5), (4, 6), (1, 1)]]
    return from_blocks(blocks, random_edges(9, 7, 25), (10, 8), distinct=False)


def no_edges():
    return from_edges(random_edges(1, 1, 0), (3, 4))


GRAPHS = [sparse, hubs, bicliques, wide_biclique, instances, no_edges]


def random_inputs(adjacency, heads=2, width=8, dtype=torch.float32):
    num_src, num_dst = adjacency.size
    return [
        torch.randn(num_src, heads, width).to(dtype),
        torch.randn(num_src, heads),
        torch.randn(num_dst, heads),
    ]


def run(backend, adjacency, inputs, grad, **options):
    """The op's output and gradients on one backend. Inputs past the third are the per-edge terms."""
    device = device_of(backend)

    def op(h, s_src, s_dst, edge_score=None, edge_weight=None):
        terms = {"edge_score": edge_score, "edge_weight": edge_weight}
        return hetkern.attention(adjacency.to(device), h, s_src, s_dst, backend=backend, **terms, **options)

    return with_gradients(op, [x.detach().to(device).requires_grad_() for x in inputs], grad)


def expected(edge_index, inputs, grad, slope=0.2, factor=None):
    def op(h, s_src, s_dst, edge_score=None, edge_weight=None):
        if factor is not None:
            edge_weight = factor if edge_weight is None else edge_weight * factor
        return reference(edge_index, h, s_src, s_dst, edge_score, edge_weight, slope)

    return with_gradients(op, [x.detach().double().requires_grad_() for x in inputs], grad)


def random_grad(adjacency, h):
    return torch.randn(adjacency.num_dst, *h.shape[1:]).to(h.dtype)


def assert_all_near(got, want, relative=1e-5, absolute=1e-6):
    """Half-precision results may also be off by their own rounding."""
    for name, a, b in zip(NAMES[: len(want)], got, want, strict=True):
        assert_near(a, b, max(relative, torch.finfo(a.dtype).eps), absolute, name)


def check(backend, graph, inputs, slope=0.2, **bounds):
    adjacency, edge_index = graph
    grad = random_grad(adjacency, inputs[0])
    got = run(backend, adjacency, inputs, grad, negative_slope=slope)
    assert got[0].dtype == inputs[0].dtype
    assert_all_near(got, expected(edge_index, inputs, grad, slope), **bounds)
