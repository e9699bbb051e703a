from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern import HeteroGraph
from hetkern.sampling import WalkGraph, restart, restart_neighbours, restart_visits
from tests.sampling.graphs import (
    BACKENDS,
    assert_frequencies,
    copies,
    every_backend,
    graphs,
    links,
    random_graph,
    seeds,
    tiny,
)
from tests.support import device_of


def exact_visits(linked, start, restart, recorded, visits):
    """The distribution of each visit, from the Markov chain that is watched only at the `recorded` nodes."""
    step = linked.double() / linked.sum(1, keepdim=True).clamp(min=1)
    stays = (1 - restart) * linked.any(1, keepdim=True).double()
    move = stays * step + (1 - stays) * step[start]
    watched = torch.linalg.solve(torch.eye(len(move)) - move * ~recorded, move * recorded).clamp(min=0)
    return [torch.linalg.matrix_power(watched, nth + 1)[start].round(decimals=12) for nth in range(visits)]


@every_backend
@pytest.mark.parametrize(("chance", "directed", "hidden"), [(0.5, False, 0), (0.15, False, 5), (0.3, True, 0)])
def test_visits_have_the_exact_distribution(chance, directed, hidden, backend):
    """From author 0. With a cap of 0 on papers the walker crosses them unrecorded; directed, it meets dead ends."""
    count, recorded = 4096, torch.ones(12, dtype=torch.bool)
    recorded[0] = recorded[4 : 4 + hidden] = False
    walker = WalkGraph(copies(tiny(), count), device_of(backend), directed=directed)
    caps = {"paper": 0} if hidden else None
    visited = restart_visits(walker, range(count), visits=5, caps=caps, restart=chance, max_moves=999, backend=backend)
    for nth, exact in enumerate(exact_visits(links(tiny(), directed), 0, chance, recorded, 5)):
        assert_frequencies((visited[:, nth] // count).bincount(minlength=12), exact)


@settings(max_examples=10)
@given(graphs, st.booleans(), st.integers(1, 12), st.none() | st.integers(0, 5), st.sampled_from([0, 0.5, 1]), seeds)
def test_every_backend_keeps_the_most_visited(graph, directed, visits, caps, chance, seed):
    options = {"visits": visits, "caps": caps, "restart": chance, "max_moves": 15, "seed": seed}
    walker, k = WalkGraph(graph, directed=directed), {"author": 2, "paper": 3, "venue": 1}
    visited = restart_visits(walker, range(walker.size), **options, backend="torch").tolist()
    expected = {kind: [] for kind in k}
    for start, walk in enumerate(visited):
        assert start not in walk
        for kind, first in walker.first.items():
            counts = Counter(node - first for node in walk if 0 <= node - first < walker.num_nodes[kind])
            assert caps is None or counts.total() <= caps
            expected[kind].append(([node for node, _ in counts.most_common()] + [-1] * 3)[: k[kind]])
    for backend in BACKENDS:
        walker = WalkGraph(graph, device_of(backend), directed=directed)
        tables = restart_neighbours(walker, k=k, **options, backend=backend)
        assert {kind: table.tolist() for kind, table in tables.items()} == expected


@every_backend
def test_a_row_depends_on_its_start_alone(backend, monkeypatch):
    graph, starts = random_graph(), [70, 3, 3, 101, 0]
    options = {"visits": 130, "max_moves": 140, "seed": 7}
    whole = restart_neighbours(WalkGraph(graph), **options, backend="torch")
    for chunk in "_CPU_CHUNK", "_GPU_CHUNK":
        monkeypatch.setattr(restart, chunk, 3 * 130)
    some = restart_neighbours(WalkGraph(graph, device_of(backend)), starts, **options, backend=backend)
    assert all(torch.equal(some[kind].cpu(), whole[kind][starts]) for kind in whole)


def test_the_seed_decides_and_the_thread_count_does_not():
    walker, threads, tables = WalkGraph(random_graph(300, 500, 5, 2000)), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            tables.append(restart_neighbours(walker)["paper"])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*tables)
    assert not torch.equal(tables[0], restart_neighbours(walker, seed=1)["paper"])


@every_backend
def test_walks_end_where_nothing_can_be_recorded(backend):
    graph = HeteroGraph({"a": 3, "b": 2, "c": 1}, {("a", "to", "a"): [[0], [0]], ("a", "to", "b"): [[1], [0]]})
    tables = restart_neighbours(WalkGraph(graph, device_of(backend)), k=1, visits=4, backend=backend)
    assert {kind: table[:, 0].tolist() for kind, table in tables.items()} == {
        "a": [-1, -1, -1, 1, -1, -1],
        "b": [-1, 0, -1, -1, -1, -1],
        "c": [-1] * 6,
    }


def test_default_caps_let_a_rare_type_be_met():
    """Papers cite 60 others but have one venue, so few visits would reach one without caps."""
    papers = torch.arange(200)
    cites = torch.stack([papers.repeat(60), torch.randint(200, (12_000,))])
    edges = {("paper", "cites", "paper"): cites, ("paper", "in", "venue"): torch.stack([papers, papers % 8])}
    walker = WalkGraph(HeteroGraph({"paper": 200, "venue": 8}, edges))
    capped, free = restart_neighbours(walker, papers), restart_neighbours(walker, papers, caps=None)
    assert capped["paper"].shape == (200, 10) and capped["venue"].shape == (200, 3)
    assert (capped["venue"][:, 0] >= 0).float().mean() > 0.99 > 0.8 > (free["venue"][:, 0] >= 0).float().mean()


def test_default_visits_follow_k():
    papers = restart_neighbours(WalkGraph(random_graph(300, 500, 5, 2000)), range(300, 800), k=50)["paper"]
    assert (papers[:, -1] >= 0).float().mean() > 0.9


def test_repeats_fill_short_rows_from_their_own_nodes():
    walker = WalkGraph(tiny())
    plain, filled = restart_neighbours(walker)["paper"], restart_neighbours(walker, repeats=True)["paper"]
    assert torch.equal(filled[plain >= 0], plain[plain >= 0])
    assert [set(row) for row in filled.tolist()] == [set(row) - {-1} or {-1} for row in plain.tolist()]


def test_empty_requests():
    walker = WalkGraph(tiny())
    assert restart_neighbours(walker, [], k=2)["paper"].shape == (0, 2)
    assert list(restart_neighbours(walker, k={"editor": 0, "venue": 0})) == ["author", "paper"]
    assert restart_neighbours(walker, k=0) == {}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"starts": [12]}, IndexError, "starts"),
        ({"k": -1}, ValueError, "k must"),
        ({"k": {"book": 1}}, ValueError, "'book'"),
        ({"caps": "even"}, ValueError, "caps must be 'balanced'"),
        ({"visits": 5000}, ValueError, "visits must be from 1 to 4,096"),
        ({"restart": float("nan")}, ValueError, "restart"),
        ({"max_moves": 0}, ValueError, "max_moves"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        restart_neighbours(WalkGraph(tiny()), **options)


@every_backend
def test_a_start_draws_from_the_stream_that_it_is_given(backend):
    walker = WalkGraph(tiny(), device_of(backend))
    own = restart_visits(walker, [1], backend=backend)
    same, other = restart_visits(walker, [1, 1], streams=[1, 99], backend=backend)
    assert torch.equal(same, own[0]) and not torch.equal(other, same)
    assert torch.equal(other, restart_visits(walker, [1], streams=[99], backend="torch")[0])
    with pytest.raises(ValueError, match="streams must have a number for each"):
        restart_neighbours(walker, [1, 2], streams=[0], backend=backend)
