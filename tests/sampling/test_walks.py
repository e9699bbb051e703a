import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern import HeteroGraph
from hetkern.ops.plain.draws import draws
from hetkern.sampling import NegativeSampler, WalkGraph, random_walks, window_pairs
from tests.sampling.graphs import BACKENDS, assert_frequencies, every_backend, every_device, graphs, links, seeds, tiny
from tests.support import device_of


def test_draws_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [bits % 2**64 for bits in draws(1234567, 3, torch.device("cpu")).tolist()] == published


@given(graphs, st.booleans())
def test_a_walk_graph_lists_each_neighbour_once(graph, directed):
    walker, linked = WalkGraph(graph, directed=directed), links(graph, directed)
    assert torch.equal(walker.degrees(), linked.sum(1))
    assert torch.equal(walker.indices.long(), linked.nonzero()[:, 1])
    assert walker.reachable == [walker.types[at] for at in walker.type_of(walker.indices).unique()]


@every_backend
def test_two_moves_follow_the_transition_matrix(backend):
    walker, linked = WalkGraph(tiny(), device_of(backend)), links(tiny()).double()
    step = linked / linked.sum(1, keepdim=True).clamp(min=1)
    walks = random_walks(walker, [5] * 20_000, length=3, backend=backend).long()
    counts = (walks[:, 1] * walker.size + walks[:, 2]).bincount(minlength=walker.size**2)
    assert_frequencies(counts, step[5][:, None] * step)


@settings(max_examples=10)
@given(graphs, st.booleans(), st.integers(1, 6), seeds)
def test_every_backend_walks_the_same_edges_and_stops_only_at_dead_ends(graph, directed, length, seed):
    linked = links(graph, directed)
    walks, *others = (
        random_walks(WalkGraph(graph, device_of(b), directed=directed), range(len(linked)), length, seed, backend=b)
        for b in BACKENDS
    )
    walks = walks.cpu()
    assert all(torch.equal(walks, other.cpu()) for other in others)
    assert walks[:, 0].tolist() == list(range(len(linked)))
    before, after = walks[:, :-1], walks[:, 1:]
    assert torch.equal(after >= 0, (before >= 0) & linked.any(1)[before])
    assert linked[before[after >= 0], after[after >= 0]].all()


@every_device
@pytest.mark.parametrize("window", [1, 2, 9])
def test_window_pairs_are_those_of_a_double_loop(window, device):
    walks = [[0, 1, 2, 1], [3, 4, -1, -1], [5, -1, -1, -1]]
    places = [(i, j) for i in range(4) for j in range(4) if 0 < abs(i - j) <= window]
    expected = [[walk[i], walk[j]] for walk in walks for i, j in places if min(walk[i], walk[j]) >= 0]
    assert sorted(window_pairs(torch.tensor(walks, device=device), window).T.tolist()) == sorted(expected)


def test_walks_of_one_node_have_no_pairs():
    assert window_pairs(random_walks(WalkGraph(tiny()), [0, 1], length=1)).shape == (2, 0)


@every_device
@pytest.mark.parametrize("power", [0, 0.75, 2])
def test_negatives_follow_a_power_of_the_degree_within_a_type(power, device):
    walker, degrees = WalkGraph(tiny(), device), links(tiny()).sum(1)
    like = torch.tensor([0, 6, 9, 11, -1]).expand(20_000, -1)
    drawn = NegativeSampler(walker, power)(like, seed=1).cpu()
    assert torch.equal(drawn, NegativeSampler(WalkGraph(tiny()), power)(like, seed=1))
    for column, own in (0, slice(0, 4)), (1, slice(4, 9)), (3, slice(10, 12)):
        weights = torch.zeros(12)
        weights[own] = degrees[own] ** power * (degrees[own] > 0)
        assert_frequencies(drawn[:, column].bincount(minlength=12), weights)
    assert (drawn[:, 2] == 9).all() and (drawn[:, 4] == -1).all()


def test_negatives_follow_given_frequencies():
    walker, frequency = WalkGraph(HeteroGraph({"none": 0, "node": 3}, {})), torch.tensor([1.0, 0.0, 16.0])
    drawn = NegativeSampler(walker, 0.5, frequency)(torch.zeros(5000, dtype=torch.int32))
    assert_frequencies(drawn.bincount(), torch.tensor([1, 0, 4]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: random_walks(w, [12]), IndexError, "starts is out of range"),
        (lambda w: random_walks(w, [-1]), IndexError, "starts is out of range"),
        (lambda w: random_walks(w, [0.5]), TypeError, "integer dtype"),
        (lambda w: random_walks(w, [0], length=0), ValueError, "length"),
        (lambda w: random_walks(w, [0], seed=1.5), TypeError, "seed"),
        (lambda w: random_walks(w, [0], backend="fast"), ValueError, "backend"),
        (lambda w: w.number("book", [0]), ValueError, "'book'"),
        (lambda w: w.number("venue", [2]), IndexError, "out of range"),
        (lambda w: NegativeSampler(w, -1), ValueError, "power"),
        (lambda w: NegativeSampler(w, frequency=torch.ones(3)), ValueError, "shape"),
        (lambda w: NegativeSampler(w, frequency=-torch.ones(12)), ValueError, "at least 0"),
        (lambda w: WalkGraph(HeteroGraph({"a": 2**30, "b": 2**30}, {})), ValueError, "at most"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(WalkGraph(tiny()))
