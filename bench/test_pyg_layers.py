"""One drop-in layer beside PyG's, in each shape, dtype and form of call, on a random graph of middling size."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hetkern
from bench.support import DEVICE
from bench.workloads import SHAPES, typed_graph

pyg = pytest.importorskip("torch_geometric.nn")
pytestmark = pytest.mark.parametrize("train", [True, False], ids=["training", "inference"])

NODES, EDGES = 5_000, 50_000


def han(heads=8, width=8, dtype=torch.float32):
    x, edges = typed_graph(2, 3, NODES, EDGES)
    layer = pyg.HANConv(64, heads * width, (list(x), list(edges)), heads, dropout=0.6)
    return layer.to(dtype), {kind: rows.to(dtype) for kind, rows in x.items()}, edges


def gat(heads=8, width=8, dtype=torch.float32, in_channels=64, **options):
    (x,), (edges,) = (own.values() for own in typed_graph(1, 1, NODES, EDGES))
    return pyg.GATConv(in_channels, width, heads, dropout=0.6, **options).to(dtype), x.to(dtype), edges


@pytest.fixture
def race_layer(race, train):
    def run(layer, *inputs, autocast=False, **options):
        def call_of(model):
            def call():
                with torch.set_grad_enabled(train), torch.autocast(DEVICE.type, torch.bfloat16, autocast):
                    out = model(*inputs, **options)
                if train:
                    sum(x.square().sum() for x in tree_leaves(out) if x.is_floating_point()).backward()

            return call

        layer.to(DEVICE).train(train)
        torch.compiler.reset()
        ours, compiled = hetkern.accelerate(copy.deepcopy(layer)), torch.compile(copy.deepcopy(layer))
        calls = {"accelerate": call_of(ours), "PyG": call_of(layer), "PyG compiled": call_of(compiled)}
        for _ in range(12):  # past the capture of a replayed layer
            calls["accelerate"]()
        race(calls, faster={"PyG": 1, "PyG compiled": 1})

    return run


@pytest.mark.parametrize("shape", SHAPES, ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("make", [han, gat])
def test_shapes(race_layer, make, shape):
    race_layer(*make(*shape))


@pytest.mark.parametrize("make", [han, gat])
def test_autocast(race_layer, make):
    race_layer(*make(), autocast=True)


@pytest.mark.parametrize("make", [han, gat])
def test_float64(race_layer, make):
    race_layer(*make(dtype=torch.float64))


def test_bipartite_gat(race_layer):
    layer, x, edges = gat(in_channels=(64, 64), add_self_loops=False)
    race_layer(layer, (x, torch.randn_like(x)), edges)


def test_gat_with_edge_features(race_layer):
    race_layer(*gat(edge_dim=8), torch.randn(EDGES, 8, device=DEVICE))


def test_gat_returning_weights(race_layer):
    race_layer(*gat(), return_attention_weights=True)
