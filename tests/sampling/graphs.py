"""Small graphs for the sampling tests, and a test of frequencies."""

import pytest
import torch
from hypothesis import strategies as st
from scipy.stats import chi2

from hetkern import HeteroGraph
from tests.support import DEVICES, usable

BACKENDS = usable("triton", "cpu", "torch")
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_device = pytest.mark.parametrize("device", DEVICES)
WRITES, CITES, IN = ("author", "writes", "paper"), ("paper", "cites", "paper"), ("paper", "in", "venue")


def tiny():
    """Author 3, paper 4 and the editor have no edges. Papers 0 and 1 cite each other, and paper 2 cites itself."""
    edges = {
        WRITES: [[0, 0, 0, 1, 1, 2], [0, 1, 2, 1, 3, 3]],
        CITES: [[0, 1, 2, 3], [1, 0, 2, 0]],
        IN: [[0, 1, 2], [0, 0, 1]],
    }
    return HeteroGraph({"author": 4, "paper": 5, "editor": 1, "venue": 2}, edges)


def random_graph(authors=40, papers=60, venues=3, edges=150, seed=0):
    generator = torch.Generator().manual_seed(seed)
    counts = {"author": authors, "paper": papers, "venue": venues}

    def pairs(source, _, destination):
        size = edges if counts[source] and counts[destination] else 0
        ends = [torch.randint(max(counts[kind], 1), (size,), generator=generator) for kind in (source, destination)]
        return torch.stack(ends)

    x = {kind: torch.randn(counts[kind], 6, generator=generator) for kind in ("author", "paper")}
    return HeteroGraph(counts, {relation: pairs(*relation) for relation in (WRITES, CITES, IN)}, x)


graphs = st.builds(
    random_graph, st.integers(0, 12), st.integers(1, 30), st.integers(0, 3), st.integers(0, 60), st.integers(0, 99)
)
seeds = st.integers(-(2**70), 2**70)


def links(graph, directed=False):
    """bool [nodes, nodes] in the global numbering: where one move can go."""
    sizes = list(graph.num_nodes.values())
    first = {kind: sum(sizes[:nth]) for nth, kind in enumerate(graph.num_nodes)}
    linked = torch.zeros(sum(sizes), sum(sizes), dtype=torch.bool)
    for (source, _, destination), edges in graph.edges.items():
        linked[edges[0] + first[source], edges[1] + first[destination]] = True
    return linked if directed else linked | linked.T


def assert_frequencies(counts, probabilities):
    """Pearson's test of independent draws, which a right sampler fails once in 100,000 seeds."""
    counts, probabilities = counts.cpu().double().flatten(), probabilities.double().flatten()
    possible = probabilities > 0
    assert counts.sum() > 0 and not counts[~possible].any()
    expected = counts.sum() * probabilities[possible] / probabilities.sum()
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    assert statistic <= chi2.isf(1e-5, max(1, int(possible.sum()) - 1))


def copies(graph, count):
    """Disjoint copies of a graph, which give independent draws in one call. Node i's are i * count + 0, 1, ..."""
    edges = {key: (pairs[..., None] * count + torch.arange(count)).flatten(1) for key, pairs in graph.edges.items()}
    return HeteroGraph({kind: nodes * count for kind, nodes in graph.num_nodes.items()}, edges)
