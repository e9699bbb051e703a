import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern import HeteroGraph
from hetkern.nn import HAN
from hetkern.sampling import MetapathSampler
from tests.sampling.graphs import (
    BACKENDS,
    CITES,
    WRITES,
    assert_frequencies,
    copies,
    every_backend,
    graphs,
    random_graph,
    seeds,
    tiny,
)
from tests.support import assert_near, device_of

PATHS = {"PAP": "paper-author-paper", "cited": [CITES], "AP": [WRITES], "VPA": "venue-paper-author"}


def sampled(graph, path, ids, fanout, backend=None, self_loops=False):
    """[ids, fanout]: the global ids of each node's neighbours, then -1."""
    sampler = MetapathSampler(graph, {"path": path}, fanout, self_loops, backend and device_of(backend), backend)
    hops = sampler.paths["path"]
    (block,) = sampler.sample({hops[-1].destination: ids})
    table = block.adjacencies["path"].table
    return torch.where(table >= 0, block.nodes[hops[0].source][table], -1).cpu()


@every_backend
@pytest.mark.parametrize(("degree", "fanout"), [(4, 2), (6, 3), (7, 2)])
def test_one_hop_is_a_uniform_choice_without_replacement(degree, fanout, backend):
    count = 8000
    star = HeteroGraph({"author": degree, "paper": 1}, {WRITES: [list(range(degree)), [0] * degree]})
    chosen = sampled(copies(star, count), [WRITES], range(count), fanout, backend) // count
    subsets = torch.zeros(2**degree)
    subsets[[sum(2**i for i in subset) for subset in itertools.combinations(range(degree), fanout)]] = 1
    assert_frequencies((2**chosen).sum(1).bincount(minlength=2**degree), subsets)


@every_backend
def test_the_first_neighbour_is_the_end_of_a_uniform_walk(backend):
    """Paper 1 has authors 0 and 1, who wrote papers {0, 1, 2} and {1, 3}."""
    count = 8000
    first = sampled(copies(tiny(), count), PATHS["PAP"], range(count, 2 * count), 1, backend)[:, 0] // count
    assert_frequencies(first.bincount(minlength=4), torch.tensor([1 / 6, 1 / 6 + 1 / 4, 1 / 6, 1 / 4]))


def test_walkers_are_dealt_evenly_however_large_a_middle_node_is():
    hub, small = torch.arange(100_000), torch.tensor([0, 100_000, 100_001, 100_002])
    writes = torch.cat([torch.stack([0 * hub, hub]), torch.stack([torch.ones_like(small), small])], 1)
    row = sampled(HeteroGraph({"author": 2, "paper": 100_003}, {WRITES: writes}), PATHS["PAP"], [0], 10)[0].tolist()
    assert len(set(row)) == 10 and set(small.tolist()) <= set(row)


@settings(max_examples=10)
@given(graphs, st.lists(st.integers(1, 9), min_size=1, max_size=2), st.booleans(), seeds)
def test_every_backend_gives_the_same_true_blocks(graph, fanouts, self_loops, seed):
    wanted = {"paper": [0, graph.num_nodes["paper"] - 1, 0], "author": list(range(graph.num_nodes["author"] // 2))}
    samplers = [MetapathSampler(graph, PATHS, fanouts, self_loops, device_of(b), b) for b in BACKENDS]
    blocks, *others = ([block.to("cpu") for block in sampler.sample(wanted, seed)] for sampler in samplers)
    for layer in reversed(range(len(fanouts))):
        nodes, num_dst, adjacencies = blocks[layer]
        assert {kind: nodes[kind][:count].tolist() for kind, count in num_dst.items()} == wanted
        for kind, ids in nodes.items():
            new = ids[num_dst.get(kind, 0) :].tolist()
            assert len(set(new) - set(wanted.get(kind, ()))) == len(new)
            assert all(torch.equal(ids, other[layer].nodes[kind]) for other in others)
        for name, hops in samplers[0].paths.items():
            source, destination, adjacency = hops[0].source, hops[-1].destination, adjacencies[name]
            assert adjacency.size == (len(nodes[source]), num_dst[destination])
            assert all(torch.equal(adjacency.table, other[layer].adjacencies[name].table) for other in others)
            whole = graph.metapath(PATHS[name], self_loops).neighbours(wanted[destination])
            rows = adjacency.neighbours(range(adjacency.num_dst))
            for node, row, true in zip(wanted[destination], rows, whole, strict=True):
                found = nodes[source][row].tolist()
                assert len(set(found)) == len(found) <= fanouts[layer] and set(found) <= set(true.tolist())
                assert len(hops) > 1 or len(found) == min(fanouts[layer], len(true))
                assert not (self_loops and source == destination) or found[0] == node
        wanted = {kind: ids.tolist() for kind, ids in nodes.items()}


@every_backend
def test_neighbours_do_not_depend_on_the_batch(backend):
    graph, some = random_graph(edges=600), [59, 3, 17]
    whole = sampled(graph, PATHS["PAP"], range(60), 30, "torch")
    assert torch.equal(sampled(graph, PATHS["PAP"], some, 30, backend), whole[some])


def test_the_thread_count_changes_nothing():
    graph, threads, tables = random_graph(300, 900, 5, 4000), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            tables.append(sampled(graph, PATHS["PAP"], range(900), 20))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*tables)


def test_with_room_for_all_neighbours_han_gives_its_full_graph_result():
    graph, some = random_graph(edges=70), [5, 40, 12]
    model = HAN.from_graph(graph, PATHS, "paper", layers=2)
    x, adjacencies = model.prepare(graph)
    model.store_semantic_weights(x, adjacencies)
    blocks = MetapathSampler(graph, PATHS, [60, 60]).sample({"paper": some})
    rows = {kind: x[kind][blocks[0].nodes[kind]] for kind in x}
    assert_near(model.embed(rows, blocks)["paper"], model.embed(x, adjacencies)["paper"][some], 1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: MetapathSampler(g, "paper-author-paper"), TypeError, "list or a dict"),
        (lambda g: MetapathSampler(g, []), ValueError, "metapaths"),
        (lambda g: MetapathSampler(g, PATHS, []), ValueError, "fanout"),
        (lambda g: MetapathSampler(g, PATHS, [5, -1]), ValueError, "fanout must be from 1 to 1,024"),
        (lambda g: MetapathSampler(g, PATHS).sample({"paper": [5]}), IndexError, r"seeds\['paper'\]"),
        (lambda g: MetapathSampler(g, PATHS).sample({"book": [0]}), ValueError, "'book'"),
        (lambda g: MetapathSampler(g, PATHS).sample([0]), TypeError, "dict"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(tiny())
