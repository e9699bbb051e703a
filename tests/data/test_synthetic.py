import pytest
import torch

from hetkern.data import synthetic
from tests.support import DEVICES


def test_a_seed_decides_the_graph():
    first, again, other = (synthetic.academic(seed).x["paper"] for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_neighbours_say_more_than_features():
    graph = synthetic.academic()
    x, y, (train, _, test) = graph.x["paper"], graph.y["paper"], graph.splits["random"]

    def accuracy(z):
        centres = torch.stack([z[train][y[train] == c].mean(0) for c in range(4)])
        return (torch.cdist(z[test], centres).argmin(1) == y[test]).float().mean()

    def spread(values, src, dst, count):
        return torch.zeros(count, x.shape[1]).index_add_(0, dst, values[src]) / dst.bincount(minlength=count)[:, None]

    author, paper = graph.edges["author", "writes", "paper"]
    of_authors = spread(x, paper, author, graph.num_nodes["author"])
    assert 0.4 < accuracy(x) < 0.7 < accuracy(spread(of_authors, author, paper, len(x))) < 0.97


@pytest.mark.parametrize("device", DEVICES)
def test_mag_like_scales(device):
    graph = synthetic.mag_like(0.01, device)
    assert graph.num_nodes == {"paper": 7364, "author": 11346, "institution": 87, "field": 600, "venue": 349}
    assert graph.edges["author", "writes", "paper"].shape[1] == pytest.approx(71_457, rel=0.01)
    assert graph.x["paper"].shape == (7364, 128) and graph.x["paper"].device.type == device
    bare = synthetic.mag_like(0.01, features=False)
    assert not bare.x and all(torch.equal(edges.cpu(), bare.edges[key]) for key, edges in graph.edges.items())
