import gc
import warnings
import weakref

import pytest
import torch
import torch_geometric.nn as pyg

import hetkern
from hetkern.pyg import cache
from tests.pyg.support import (
    DEVICE,
    FORMS,
    METADATA,
    accelerated,
    assert_as_pyg,
    in_form,
    random_edges,
    random_inputs,
)
from tests.support import assert_near, needs_gpu, run_python


@pytest.fixture
def conv():
    return pyg.GATConv(4, 3, heads=2).to(DEVICE)


@pytest.fixture
def x():
    return torch.randn(9, 4).to(DEVICE)


@pytest.mark.parametrize("form", FORMS)
def test_layers_share_one_conversion(conv, x, form, conversions):
    graph = in_form(random_edges(9, 9, 30), (9, 9), form)
    for _ in range(3):
        accelerated(conv)(x, graph)
    assert len(conversions) == 1


def through_numpy(edges):
    edges.numpy()[0, 3] = (edges[0, 3] + 1) % 9


EDITS = {
    "in place": lambda edges: edges[1].add_(1).remainder_(9),
    "through data": lambda edges: edges.data[0, -1:].add_(1).remainder_(9),
    "sources swapped": lambda edges: edges.data[0].copy_(edges[0].flip(0)),
    "edges reordered": lambda edges: edges.data.copy_(edges.flip(1)),
    "ends swapped": lambda edges: edges.data.copy_(edges.flip(0)),
    "data replaced": lambda edges: setattr(edges, "data", random_edges(9, 9, 30).int()),
    "shrunk": lambda edges: edges.resize_(2, 11),
    **({"through numpy": through_numpy} if DEVICE == "cpu" else {}),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen(conv, x, edit):
    ours, edges = accelerated(conv), random_edges(9, 9, 30)
    ours(x, edges)
    EDITS[edit](edges)
    assert_as_pyg(conv, x, edges, ours=ours, return_attention_weights=True)


@pytest.mark.parametrize("part", ["crow_indices", "col_indices"])
def test_an_edit_of_a_sparse_matrix_is_seen(conv, x, part):
    edges = torch.tensor([[1, 5, 7], [0, 0, 1]], device=DEVICE)
    ours, matrix = accelerated(conv), in_form(edges, (9, 9), "csr")
    ours(x, matrix)
    getattr(matrix, part)().data[1] -= 1
    assert_as_pyg(conv, x, matrix, ours=ours)


def test_inference_mode(conv, x):
    ours, lasting = accelerated(conv), random_edges(9, 9, 30)
    with torch.inference_mode():
        edges = random_edges(9, 9, 30)
        ours(x, edges), ours(x, lasting)
        edges[0] = 2
        assert_near(ours(x, edges), conv(x, edges), 1e-5)
    assert_as_pyg(conv, x, lasting, ours=ours, return_attention_weights=True)


def test_a_new_tensor_at_an_old_address_and_new_node_counts(conv, x):
    ours, memory = accelerated(conv), random_edges(5, 5, 30)
    for count in 9, 9, 5:
        memory.copy_(random_edges(5, 5, 30))
        assert_near(ours(x[:count], memory[:]), conv(x[:count], memory), 1e-5)
        assert_near(ours(x[:count], memory), conv(x[:count], memory), 1e-5)


@pytest.mark.parametrize("as_adjacency", [False, True])
def test_a_dead_graph_is_freed_without_the_cycle_collector(as_adjacency):
    ours, (x, edges) = accelerated(pyg.HANConv(5, 8, METADATA).to(DEVICE)), random_inputs()
    if as_adjacency:
        edges = {r: hetkern.Adjacency.from_edge_index(e, (len(x[r[0]]), len(x[r[2]]))) for r, e in edges.items()}
    out = ours(x, edges)["a"]
    layout = weakref.ref(list(cache._conversions.values())[-1].adjacencies[0].layout)
    graph = weakref.ref(edges[METADATA[1][0]])
    gc.disable()
    try:
        del edges[METADATA[1][0]]
        assert graph() is None
        out.sum().backward()
        del out
        assert layout() is None
    finally:
        gc.enable()


def test_a_lasting_graph_keeps_few_conversions(conv):
    ours, edges, before = accelerated(conv), random_edges(3, 3, 30), len(cache._conversions)
    for count in range(3, 20):
        ours(torch.randn(count, 4, device=DEVICE), edges)
    assert len(cache._conversions) <= before + cache._USES_OF_A_GRAPH


@needs_gpu
def test_a_layer_waits_for_the_gpu_once():
    ours, inputs = accelerated(pyg.HANConv(5, 8, METADATA, dropout=0.5).cuda()), random_inputs()
    ours(*inputs)["a"].sum().backward()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            ours(*inputs)["a"].sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@needs_gpu
@torch.no_grad()
def test_a_capture_after_a_small_edge_index_moved_to_new_storage(conv, x):
    ours, edges, graph = accelerated(conv), random_edges(9, 9, 30), torch.cuda.CUDAGraph()
    ours(x, edges)
    stale, edges.data = edges.data, edges.clone()
    stale.zero_()
    ours(x, edges)
    with torch.cuda.graph(graph):
        out = ours(x, edges)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, conv(x, edges))


CAPTURE = """
import torch, torch_geometric.nn as pyg, hetkern.pyg
torch.set_grad_enabled(False)
conv, x, edges = hetkern.pyg.GATConv(4, 3).cuda(), torch.randn(9, 4).cuda(), torch.randint(1, 9, (2, 30)).cuda()
conv(x, edges)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = conv(x, edges)
x.normal_()
graph.replay()
torch.testing.assert_close(out, pyg.GATConv.forward(conv, x, edges))
print("replayed")
edges[0, 0] = 0
graph.replay()
torch.cuda.synchronize()
"""


@needs_gpu
def test_a_cuda_graph_replays_until_the_edges_change():
    out, err = run_python("-c", CAPTURE, fails=True)
    assert "replayed" in out, err
    assert "an edge_index changed" in out + err
