import pytest
import torch
from torch.nn.functional import logsigmoid, normalize

from hetkern import HeteroGraph
from hetkern.content import deepwalk
from hetkern.content.deepwalk import _pair_weights, _step
from hetkern.sampling import WalkGraph
from tests.support import DEVICES, assert_near


def communities(device="cpu"):
    """Four groups of 100 nodes, one hub that all of them touch, and node 400 with no edge."""
    source = torch.arange(400).repeat(4)
    end = source // 100 * 100 + torch.randint(100, source.shape)
    hub = torch.stack([torch.arange(400), torch.zeros(400, dtype=torch.int64)])
    edges = {("a", "knows", "a"): torch.stack([source, end]), ("a", "in", "hub"): hub}
    return WalkGraph(HeteroGraph({"a": 401, "hub": 1}, edges), device)


@pytest.mark.parametrize("device", DEVICES)
def test_finds_communities_despite_a_hub(device):
    vectors = deepwalk(communities(device), 16).cpu()
    assert vectors.norm(dim=1).max() < 10 and not vectors[400].any()
    unit = normalize(vectors[:400] - vectors[:400].mean(0))
    nearest = (unit @ unit.T).fill_diagonal_(-1).argmax(1)
    assert (nearest // 100 == torch.arange(400) // 100).float().mean() > 0.97


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_gives_the_same_bits_and_leaves_torchs_generator_alone(device):
    walker, state = communities(device), torch.get_rng_state()
    first, again, other = (deepwalk(walker, 8, walks=1, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


class Recorder:
    def __init__(self):
        self.vectors, self.gradient = torch.randn(7, 4), torch.zeros(7, 4)

    def ascend(self, nodes, gradients):
        self.gradient.index_put_((nodes,), gradients, accumulate=True)


def test_a_step_follows_the_gradient_of_word2vecs_loss():
    walks, negatives, window, ratio = [[0, 1, 2, 1, 3], [4, 3, -1, -1, -1]], [[5, 0], [2, 5]], 2, 3
    tables = Recorder(), Recorder()
    inner, outer = (table.vectors.double().requires_grad_() for table in tables)
    loss = 0
    for walk, drawn in zip(walks, negatives, strict=True):
        for reach in range(1, window + 1):  # word2vec draws one of these for each centre
            for i, centre in enumerate(node for node in walk if node >= 0):
                for j in set(range(max(i - reach, 0), min(i + reach + 1, 5))) - {i}:
                    loss -= logsigmoid(inner[centre] @ outer[walk[j]]) * (walk[j] >= 0) / window
                    loss -= ratio * logsigmoid(-outer[drawn] @ inner[centre]).mean() / window
    loss.backward()
    _step(*tables, torch.cat([torch.tensor(walks), torch.tensor(negatives)], 1), _pair_weights(5, 2, window, ratio))
    assert_near(tables[0].gradient, -inner.grad, 1e-6)
    assert_near(tables[1].gradient, -outer.grad, 1e-6)


def test_dead_ends_and_graphs_without_edges():
    chain = HeteroGraph({"a": 4}, {("a", "next", "a"): [[0, 1], [1, 2]]})
    assert deepwalk(WalkGraph(chain, directed=True), 4).isfinite().all()
    assert not deepwalk(WalkGraph(HeteroGraph({"a": 3}, {})), 4).any()


@pytest.mark.parametrize("name", ["dim", "walks", "length", "window", "negatives", "lr"])
def test_bad_settings_are_named(name):
    with pytest.raises(ValueError, match=name):
        deepwalk(communities(), **{name: -1})
