"""Training steps of PyG models, with and without `hetkern.accelerate`."""

import copy
import itertools

import pytest
import torch

import hetkern
from bench.support import DEVICE, ON_GPU, data_path
from bench.workloads import HAN_PATHS, typed_graph

pyg = pytest.importorskip("torch_geometric.nn")

CLASSES = 4
NO_SLOWER = {"PyG": 1, "PyG compiled": 1}


class HAN(torch.nn.Module):
    def __init__(self, x, edges):
        super().__init__()
        widths = {kind: rows.shape[1] for kind, rows in x.items()}
        self.conv = pyg.HANConv(widths, 64, (list(x), list(edges)), heads=8, dropout=0.6)
        self.classifier = torch.nn.Linear(64, CLASSES)

    def forward(self, x, edges):
        return self.classifier(torch.cat([z for z in self.conv(x, edges).values() if z is not None]))


class OneTypeHAN(HAN):
    """Its loss ignores all node types but one."""

    def forward(self, x, edges):
        return self.classifier(self.conv(x, edges)["type0"])


class GAT(torch.nn.Module):
    def __init__(self, x, edges):
        super().__init__()
        self.first = pyg.GATConv(x.shape[1], 8, heads=8, dropout=0.6)
        self.second = pyg.GATConv(64, CLASSES, dropout=0.6)

    def forward(self, x, edges):
        return self.second(torch.nn.functional.elu(self.first(x, edges)), edges)


def step_of(model, batches):
    """One Adam step on the next batch. With several batches, each step's edges are new tensors."""
    optimiser, turns = torch.optim.Adam(model.parameters(), 0.005, weight_decay=0.001), itertools.cycle(batches)
    labels = torch.randint(CLASSES, (1 << 20,), device=DEVICE)

    def step():
        x, edges = next(turns)
        if len(batches) > 1:
            edges = {key: value.clone() for key, value in edges.items()} if isinstance(edges, dict) else edges.clone()
        optimiser.zero_grad()
        logits = model(x, edges)
        torch.nn.functional.cross_entropy(logits, labels[: len(logits)]).backward()
        optimiser.step()

    return step


def contenders(kind, batches, compiled=True):
    model = kind(*batches[0]).to(DEVICE)
    models = {"accelerate": hetkern.accelerate(copy.deepcopy(model)), "PyG": model}
    if compiled:
        torch.compiler.reset()
        models["PyG compiled"] = torch.compile(copy.deepcopy(model), dynamic=len(batches) > 1)
    steps = {name: step_of(model, batches) for name, model in models.items()}
    for name, step in steps.items():  # no capture and no second compilation may fall into the race
        for _ in range(12 if name == "accelerate" else len(batches) - 1):
            step()
    return steps


def real_graph(name):
    """The target type's features, and its meta-paths multiplied out, sorted by source as PyG leaves them."""
    graph = hetkern.load(data_path(f"{name}.npz"))
    kind = graph.labelled_type
    edges = {(kind, path, kind): graph.metapath(path).edge_index().flip(0).to(DEVICE) for path in HAN_PATHS[name]}
    return {kind: graph.x[kind].to_dense().to(DEVICE)}, edges


def homogeneous(x, edges):
    return next(iter(x.values())), list(edges.values())[-1]


@pytest.mark.parametrize("name, target", [("acm", 10 if ON_GPU else 30), ("dblp", 20 if ON_GPU else 30)])
def test_han_step(race, name, target):
    timings = race(contenders(HAN, [real_graph(name)]), faster=NO_SLOWER | {"PyG": target})
    assert timings["PyG"] is None or 20 * timings["accelerate"].peak_mib <= timings["PyG"].peak_mib


def test_han_step_on_imdb(race):
    race(contenders(HAN, [real_graph("imdb")]), faster=NO_SLOWER)


def test_gat_step_on_acm(race):
    race(contenders(GAT, [homogeneous(*real_graph("acm"))]), faster=NO_SLOWER)


@pytest.mark.parametrize("types", [1, 4, 20])
def test_60_tiny_relations(race, types):
    """Compiling PyG's 60 copies of its layer takes minutes."""
    race(contenders(HAN, [typed_graph(types, 60, 50, 200)], compiled=False), faster={"PyG": 2})


SIZES = {"tiny": (30, 100), "sampled": (10_000, 50_000)}


def batches_of(kind, size, count):
    nodes, edges = SIZES[size]
    graphs = [typed_graph(2, 3, nodes + 3 * number, edges + 11 * number) for number in range(count)]
    return [homogeneous(*graph) for graph in graphs] if kind is GAT else graphs


@pytest.mark.parametrize("kind", [HAN, OneTypeHAN, GAT])
def test_tiny_graph(race, kind):
    race(contenders(kind, batches_of(kind, "tiny", 1)), faster=NO_SLOWER)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", [HAN, GAT])
def test_new_graph_at_every_step(race, kind, size):
    race(contenders(kind, batches_of(kind, size, 8)), faster=NO_SLOWER)
