"""The CPU kernels have loops for 1, 2, 4 and 8 heads at a time, and for rows that end within a vector."""

import pytest
import torch

from tests.ops import attention_cases as cases
from tests.ops.attention_cases import assert_all_near, check, random_grad, random_inputs, run
from tests.support import usable


@pytest.mark.skipif(not usable("cpu"), reason="needs the C++ library")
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
