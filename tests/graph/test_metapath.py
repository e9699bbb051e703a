import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hetkern
from hetkern import HeteroGraph
from hetkern.backend import device_for
from hetkern.graph import cover, metapath
from hetkern.graph.layout import Layout
from hetkern.graph.memory import MetapathTooLargeError
from hetkern.graph.metapath import Metapath
from hetkern.graph.path import resolve
from tests.graph.metapath_cases import REAL, eager_blocks, expected, graphs_and_paths, held, relation
from tests.support import DEVICES, assert_near, usable, with_gradients

needs_native = pytest.mark.skipif(not usable("cpu"), reason="needs the C++ library")


def tagged(papers, tags, kind):
    ends = relation(papers, tags, kind, torch.Generator().manual_seed(0))
    return HeteroGraph({"paper": papers, "tag": tags}, {("paper", "has", "tag"): ends})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("native", "instances"), [(True, False), (False, False), (True, True)])
@settings(max_examples=120)
@given(case=graphs_and_paths(), self_loops=st.booleans(), entry_cost=st.sampled_from([1, 3]), data=st.data())
def test_each_pair_is_held_as_often_as_it_should_be(device, native, instances, case, self_loops, entry_cost, data):
    graph, hops = case
    want = expected(graph, hops, self_loops, instances)
    rows = data.draw(st.lists(st.integers(0, len(want) - 1), max_size=60)) if len(want) else []
    with eager_blocks(entry_cost, native):
        path = Metapath(graph.to(device), hops, self_loops, instances)
        whole, part, footprint = path.adjacency(), path.adjacency(rows), path.footprint()
    assert whole.device.type == part.device.type == device
    assert footprint.exact and footprint.edges == whole.num_edges == want.sum()
    assert footprint.edges - footprint.in_bicliques == whole.layout.num_explicit
    assert held(part).equal(want[rows]) and held(whole).equal(want)
    assert not whole.layout.distinct or (want <= 1).all()
    assert not whole.layout.symmetric or (want.equal(want.T) and whole.layout.bicliques is None)


@needs_native
@pytest.mark.skipif(not usable("triton"), reason="needs Triton")
@pytest.mark.parametrize(("papers", "others", "entry_cost"), [(40, 0, 1), (30, 9000, 3), (20, 30, 15), (5, 30, 100)])
def test_bits_give_the_blocks_that_lists_do(papers, others, entry_cost):
    device, generator = device_for("triton"), torch.Generator().manual_seed(0)
    sizes = {"paper": papers, "other": others}
    edges = {(kind, "has", "tag"): relation(size, 7, "popular", generator) for kind, size in sizes.items()}
    graph = HeteroGraph(sizes | {"tag": 7}, edges).to(device)
    hops = resolve(graph, "other-tag-paper" if others else "paper-tag-paper")
    product = Metapath(graph, hops)._product(None)
    with eager_blocks(entry_cost):
        bits, lists = cover.BitCover(product), cover.TreeCover(product, blocks=True)
        assert bits.size() == lists.size()
        explicit, blocks = bits.build()
    assert len(explicit.indices) == bits.size().explicit
    assert held(hetkern.Adjacency(Layout(explicit.num_columns, *explicit[:2], blocks))).equal(expected(graph, hops))


def test_the_last_type_gathers():
    graph = HeteroGraph({"a": 3, "b": 2, "c": 2}, {("a", "r", "b"): [[0, 2], [1, 1]], ("c", "s", "b"): [[0], [1]]})
    adjacency = graph.metapath("a-b-c", self_loops=True)
    assert adjacency.size == (3, 2)
    assert [sorted(row.tolist()) for row in adjacency.neighbours([0, 1])] == [[0, 2], []]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=40)
@given(case=graphs_and_paths(), instances=st.booleans(), dropout=st.sampled_from([0.0, 0.5]))
def test_attention_equals_that_on_the_multiplied_out_graph(device, case, instances, dropout):
    graph, hops = case
    with eager_blocks():
        adjacency = graph.to(device).metapath(hops, self_loops=True, instances=instances)
    assume(adjacency.layout.bicliques is not None and adjacency.num_edges < 10**6)
    assert_same_attention(adjacency, dropout)


@needs_native
@pytest.mark.parametrize("name", ["acm-psp", "acm3025-psp", "dblp-apcpa", "dblp-aptpa", "yelp-ubu"])
def test_attention_on_real_bicliques(data_dir, name):
    file, path, _ = REAL[name]
    adjacency = hetkern.load(data_dir / file).to(DEVICES[-1]).metapath(path, self_loops=True)
    assert adjacency.layout.bicliques is not None
    assert_same_attention(adjacency, 0.0, 0.5)


def assert_same_attention(adjacency, *dropouts):
    """Holds outputs and gradients against the CSR kernel's, with many scores tied."""
    sizes, expanded = (adjacency.num_src, adjacency.num_dst), adjacency.expanded()
    h, grad = (torch.randn(size, 2, 4, device=adjacency.device) for size in sizes)
    s_src, s_dst = (torch.randn(size, 2, device=adjacency.device).round(decimals=1) for size in sizes)
    inputs = [t.requires_grad_() for t in (h, s_src, s_dst)]

    def run(on, dropout):
        torch.manual_seed(1)
        return with_gradients(lambda *args: hetkern.attention(on, *args, dropout=dropout), inputs, grad)

    for dropout in dropouts:
        for got, want in zip(run(adjacency, dropout), run(expanded, dropout), strict=True):
            assert_near(got, want, 1e-5, 1e-6)


@needs_native
@pytest.mark.parametrize("name", REAL)
def test_real_metapaths(data_dir, name):
    file, path, edges = REAL[name]
    graph = hetkern.load(data_dir / file)
    adjacency = graph.metapath(path)
    assert adjacency.num_edges == edges
    rows = np.arange(0, adjacency.num_dst, max(1, edges // 300_000))
    want = scipy.sparse.identity(adjacency.num_dst, format="csr")[rows]
    for hop in reversed(resolve(graph, path)):
        ends, shape = graph.edges[hop.key].numpy(), (graph.num_nodes[hop.key[0]], graph.num_nodes[hop.key[2]])
        step = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape)
        want = want @ (step if hop.reverse else step.T)
    dst, src = want.nonzero()
    for chosen in (adjacency.select(rows), graph.metapath(path, rows=rows)):
        got_src, got_dst = chosen.edge_index().numpy()
        assert np.array_equal(np.sort(got_dst << 32 | got_src), np.sort(dst.astype(np.int64) << 32 | src))


@needs_native
def test_storage_follows_what_the_graph_gains():
    assert tagged(3000, 2000, "sparse").metapath("paper-tag-paper").layout.bicliques is None
    for kind in ("one", "popular"):
        adjacency = tagged(20_000, 5, kind).metapath("paper-tag-paper")
        assert adjacency.nbytes < adjacency.num_edges / 20


@needs_native
@pytest.mark.parametrize("uneven", [False, True])
def test_the_result_is_the_same_on_any_number_of_threads(uneven):
    """Threads take over from one another, and so visit the tree out of order."""
    graph, path, before = tagged(10_000, 100, "popular"), "paper-tag-paper", torch.get_num_threads()
    if uneven:
        # While one thread is held up in the first 64 rows, another comes to the next block's first row from within it.
        slow, quick = torch.arange(500_000), torch.arange(100)
        tags = torch.cat([torch.stack([slow, 0 * slow]), torch.stack([quick, 0 * quick + 1])], 1)
        readers = [[0, *range(256)], [1] + [0] * 64 + [1] * 192]
        edges = {("paper", "has", "tag"): tags, ("reader", "follows", "tag"): readers}
        graph, path = HeteroGraph({"paper": len(slow), "tag": 2, "reader": 256}, edges), "paper-tag-reader"

    def built(threads):
        torch.set_num_threads(threads)
        try:
            layout = graph.metapath(path).layout
        finally:
            torch.set_num_threads(before)
        return layout.indptr, layout.indices, *layout.bicliques

    alone = built(1)
    for threads in (2, 2, 2, 2, 3, 8):
        assert all(map(torch.equal, built(threads), alone))


def test_disjoint_cliques_need_no_native_library():
    with eager_blocks(entry_cost=24, native=False):
        adjacency = tagged(200_000, 4, "one").metapath("paper-tag-paper", self_loops=True)
    assert adjacency.num_edges >= 10**10 and adjacency.nbytes < 20e6


@pytest.mark.parametrize("rows", [None, [0, 1, 2]])
@pytest.mark.parametrize("edit", ["in place", "through numpy", "replaced", "more nodes"])
def test_edits_to_the_graph_are_seen(edit, rows):
    key = ("paper", "has", "tag")
    graph = HeteroGraph({"paper": 3, "tag": 2}, {key: [[0, 1, 2], [0, 0, 1]]})
    graph.metapath("paper-tag-paper", rows=rows)
    if edit == "in place":
        graph.edges[key][1, 0] = 1
    elif edit == "through numpy":
        graph.edges[key].numpy()[1, 0] = 1
    elif edit == "replaced":
        graph.edges[key] = torch.tensor([[2, 0, 0, 1], [0, 0, 0, 1]])
    else:
        graph.num_nodes["paper"] = 4
    want = expected(graph, resolve(graph, "paper-tag-paper"))
    assert held(graph.metapath("paper-tag-paper", rows=rows)).equal(want if rows is None else want[rows])


def test_an_edit_reaches_every_path_that_was_kept():
    graph, paths = tagged(3, 2, "one"), ["paper-tag-paper", "tag-paper"]
    for _ in range(2):
        for path in paths:
            assert held(graph.metapath(path, rows=[0, 1, 2])).equal(expected(graph, resolve(graph, path)))
        graph.edges["paper", "has", "tag"][1, 0] ^= 1


def test_rows_reuse_the_relations_and_leave_the_graph_as_it_was(monkeypatch):
    graph = tagged(50, 5, "popular")
    before = pickle.dumps(graph)
    graph.metapath("paper-tag-paper", rows=[1])
    monkeypatch.delattr(metapath, "hop_csr")
    assert held(graph.metapath("paper-tag-paper", rows=[2])).equal(
        expected(graph, resolve(graph, "paper-tag-paper"))[[2]]
    )
    assert len(pickle.dumps(graph)) == len(before)


@pytest.mark.parametrize(
    ("rows", "error", "words"),
    [([3], IndexError, "got 3 for 3 nodes"), ([-1], IndexError, "got -1"), ([0.5], TypeError, "integer dtype")],
)
def test_bad_rows(rows, error, words):
    with pytest.raises(error, match=words):
        tagged(3, 2, "one").metapath("paper-tag-paper", rows=rows)


def test_an_edge_edited_out_of_range_is_an_error():
    graph = tagged(3, 2, "one")
    graph.edges["paper", "has", "tag"][1, 0] = 2
    with pytest.raises(IndexError, match="paper/has/tag"):
        graph.metapath("paper-tag-paper")


@pytest.mark.parametrize("native", [pytest.param(True, marks=needs_native), False])
def test_a_path_that_cannot_fit_is_refused_with_its_size(monkeypatch, native):
    graph = tagged(4000, 20, "sparse")
    edges = expected(graph, resolve(graph, "paper-tag-paper")).sum()
    monkeypatch.setattr(metapath, "available_bytes", lambda device: 5 << 20)
    monkeypatch.setattr(metapath, "_SURELY_FREE", 0)
    with eager_blocks(entry_cost=200, native=native):
        with pytest.raises(
            MetapathTooLargeError, match=rf"paper-tag-paper has {edges:,} edges.* 5.0 MiB is free.*rows="
        ):
            graph.metapath("paper-tag-paper")
        assert graph.metapath("paper-tag-paper", rows=torch.arange(100)).num_dst == 100
    assert graph.metapath("paper-tag-paper", instances=True).num_edges > edges


@pytest.mark.parametrize("native", [pytest.param(True, marks=needs_native), False])
def test_a_path_too_long_to_count_is_estimated(monkeypatch, native):
    path = Metapath(tagged(3000, 100, "sparse"), "paper-tag-paper")
    monkeypatch.setattr(metapath, "CHEAP_INSTANCES", 0)
    monkeypatch.setattr(metapath, "_SURELY_FREE", 0)
    with eager_blocks(native=native):
        estimate = path.footprint()
        assert not estimate.exact and estimate.edges == pytest.approx(path.adjacency().num_edges, rel=0.1)
        monkeypatch.setattr(metapath, "available_bytes", lambda device: 1000)
        with pytest.raises(MemoryError, match=f"about {round(estimate.edges, -4):,} edges"):
            path.adjacency()


@needs_native
def test_plain_csr_serves_where_it_alone_fits(monkeypatch):
    graph = tagged(3000, 100, "sparse")
    monkeypatch.setattr(metapath, "_SURELY_FREE", 0)
    with eager_blocks(entry_cost=20):
        covered = Metapath(graph, "paper-tag-paper").footprint()
        monkeypatch.setattr(metapath, "available_bytes", lambda device: covered.nbytes - 1)
        layout = graph.metapath("paper-tag-paper").layout
    assert covered.in_bicliques and layout.symmetric and layout.num_explicit == covered.edges
