"""The CPU kernels have loops for each size of a group of heads, each dtype, and rows that end within a vector."""

import pytest
import torch

from tests.ops import attention_cases as cases
from tests.ops.attention_cases import assert_all_near, check, random_grad, random_inputs, run
from tests.support import usable

pytestmark = pytest.mark.skipif(not usable("cpu"), reason="needs the C++ library")


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 5, 8, 9])
@pytest.mark.parametrize("make", [cases.hubs, cases.bicliques])
def test_each_way_to_fill_the_cpu_vectors(make, heads):
    adjacency, _ = make()
    edge_index, edges = adjacency.edge_index(), adjacency.num_edges
    for width, terms in (1, 0), (3, 2), (7, 0), (16, 0), (21, 0), (45, 2):
        inputs = random_inputs(adjacency, heads, width) + [torch.randn(edges, heads) for _ in range(terms)]
        check("cpu", (adjacency, edge_index), inputs)
        grad, results = random_grad(adjacency, inputs[0]), []
        for backend in "cpu", "torch":
            torch.manual_seed(width)
            results.append(run(backend, adjacency, inputs, grad, dropout=0.5))
        assert_all_near(*results, absolute=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(1, 3), (3, 5), (8, 8), (9, 7), (2, 80)], ids=str)
@pytest.mark.parametrize(("make", "terms"), [(cases.sparse, 0), (cases.sparse, 2), (cases.bicliques, 0)])
def test_half_precision_is_float32_rounded_once(make, terms, shape, dtype):
    adjacency, (src, _) = make()
    h, *scores = random_inputs(adjacency, *shape, dtype)
    h[src[0], 0, :3] = torch.tensor([torch.nan, torch.inf, 1e-7])
    scores += [torch.randn(adjacency.num_edges, shape[0]) for _ in range(terms)]
    grad = random_grad(adjacency, h)
    half, full = (run("cpu", adjacency, [x, *scores], grad) for x in (h, h.float()))
    for got, want in zip(half, full, strict=True):
        torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=0, equal_nan=True)
