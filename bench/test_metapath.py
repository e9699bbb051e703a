"""Building meta-paths beside PyG, and attention on their bicliques beside our own CSR kernel."""

import functools
from unittest import mock

import pytest

import hetkern
from bench.support import DEVICE, ON_GPU, data_path, needs_gpu
from bench.workloads import mag_like
from hetkern.benchmark.attention import AttentionCalls
from hetkern.graph import cover
from hetkern.graph.path import resolve
from tests.graph.metapath_cases import REAL

PVP, PAP = "paper-venue-paper", "paper-author-paper"
SECONDS = 0.03 if ON_GPU else 0.1


@functools.cache
def loaded(file):
    return hetkern.load(data_path(file)).to(DEVICE)


def real(name):
    file, path, _ = REAL[name]
    return loaded(file), path


def add_metapaths(graph, path):
    """PyG's transform, with the reverse relations that it needs made beforehand."""
    geometric = pytest.importorskip("torch_geometric")
    data, keys = geometric.data.HeteroData(), []
    for hop in resolve(graph, path):
        keys.append((hop.source, "rev_" * hop.reverse + hop.relation, hop.destination))
        data[keys[-1]].edge_index = graph.edges[hop.key].flip(0) if hop.reverse else graph.edges[hop.key]
        data[hop.source].num_nodes = graph.num_nodes[hop.source]
    return functools.partial(geometric.transforms.AddMetaPaths([keys]), data)


def multiplied_out(graph, path):
    """Plain CSR at its best: unlike `expanded()`, it knows that it is its own transpose."""
    with mock.patch.object(cover, "MIN_SAVING", 1):
        return graph.metapath(path, self_loops=True)


def step(adjacency, dropout=0.0):
    return AttentionCalls(adjacency).hetkern(dropout=dropout)


def race_builds(race, graph, path, times):
    from hetkern.pyg import AddMetaPaths

    peer = add_metapaths(graph, path)
    drop_in = functools.partial(AddMetaPaths(peer.func.metapaths), *peer.args)
    for name, build in {"graph.metapath": lambda: graph.metapath(path), "drop-in": drop_in}.items():
        race({name: build, "PyG": peer}, {"PyG": times}, seconds=SECONDS)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("imdb-mdm", 1),
        ("dblp-apa", 1),
        ("yelp-ubu", 1),
        pytest.param("amazon-ubu", 1, marks=needs_gpu),
        ("acm-psp", 10),
        ("dblp-apcpa", 10),
        ("dblp-aptpa", 10),
        ("yelp-bcib", 10),
    ],
)
def test_build(race, name, times):
    race_builds(race, *real(name), times)


def test_build_pap_at_mag_size(race):
    race_builds(race, mag_like(1.0 if ON_GPU else 0.25), PAP, 1)


@pytest.mark.parametrize("name", ["imdb-mdm", "dblp-apa", pytest.param("dblp-apcpa", marks=needs_gpu)])
def test_build_and_first_step(race, name):
    """The first step makes the transpose and the schedules."""
    graph, path = real(name)
    calls, build = AttentionCalls(graph.metapath(path)), add_metapaths(graph, path)
    peer_step = calls.pyg()
    contenders = {"hetkern": lambda: calls.hetkern(graph.metapath(path))(), "PyG": lambda: (build(), peer_step())}
    race(contenders, {"PyG": 1}, seconds=SECONDS)


@pytest.mark.skipif(ON_GPU, reason="a target for the CPU")
def test_pyp_built_and_trained(race):
    graph, path = real("aminer-pyp")
    race({"build, forward, backward": lambda: step(graph.metapath(path, True))()}, within_ms=2000)


@pytest.mark.parametrize(
    ("name", "on_cpu", "on_gpu"),
    [
        ("aminer-pcp", 30, 30),
        ("yelp-ubcibu", 30, 30),
        ("acm-psp", 3, 0.9),
        ("dblp-apcpa", 3, 0.9),
        ("dblp-aptpa", 0.9, 0.9),
        ("yelp-ubu", 0.9, 0.9),
        ("amazon-ubu", 0.9, 0.9),
    ],
)
def test_scan(race, name, on_cpu, on_gpu):
    graph, path = real(name)
    contenders = {"bicliques": step(graph.metapath(path, True)), "CSR": step(multiplied_out(graph, path))}
    race(contenders, {"CSR": on_gpu if ON_GPU else on_cpu}, clock="device_ms", seconds=SECONDS)


@pytest.mark.parametrize("name", ["acm-psp", "dblp-apcpa", "dblp-aptpa"])
def test_walk_with_edge_dropout(race, name):
    graph, path = real(name)
    contenders = {"bicliques": step(graph.metapath(path, True), 0.6), "CSR": step(multiplied_out(graph, path), 0.6)}
    race(contenders, {"CSR": 0.9}, clock="device_ms", seconds=SECONDS)


def test_pvp_at_mag_size_and_its_growth(race):
    """A tenth of the papers on the same venues is a hundredth of the edges."""
    whole, tenth = (mag_like(scale).metapath(PVP, True) for scale in (1.0, 0.1))
    assert whole.num_edges > 5e9
    contenders = {f"{whole.num_edges:.1e} edges": step(whole), "a tenth of the papers": step(tenth)}
    race(contenders, {"a tenth of the papers": 1 / 20}, within_ms=10 if ON_GPU else 1500, seconds=SECONDS)
