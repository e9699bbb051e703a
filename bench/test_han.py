"""HAN's full-graph training step in PyG's form: 8 heads of 8, float32, dropout 0.6 on the attention, and Adam."""

import functools

import pytest
import torch

import hetkern
from bench.conftest import LINES
from bench.support import DEVICE, ON_GPU, WORLD, data_path, needs_gpu, replayed, training_step
from bench.workloads import HAN_PATHS, SCALE, SHAPES
from hetkern.benchmark.timing import wall_ms
from hetkern.data import synthetic
from hetkern.nn import pyg_form
from hetkern.training.adam import Adam
from hetkern.training.han import Plan, han_task
from tests.support import run_python

PATHS = HAN_PATHS | {
    "mag-like": ["paper-author-paper"],
    "140 relations": [f"node/r{number}/node" for number in range(140)],
}
GPU_TARGETS = {"imdb": 10, "acm": 12, "dblp": 15, "mag-like": 6}
CPU_TARGETS = {"imdb": 3, "acm": 40, "dblp": 40}
ADAM = {"lr": 0.005, "weight_decay": 0.001}


@functools.lru_cache(maxsize=1)
def graph_of(name):
    if name == "mag-like":
        return synthetic.mag_like(SCALE)
    if name == "140 relations":
        edges = {tuple(path.split("/")): torch.randint(1000, (2, 5000)) for path in PATHS[name]}
        x, y, split = torch.randn(1000, 64), torch.randint(4, (1000,)), torch.arange(1000).split(400)
        return hetkern.HeteroGraph({"node": 1000}, edges, x={"node": x}, y={"node": y}, splits={"random": split})
    return hetkern.load(data_path(f"{name}.npz"))


def task_of(name, **options):
    return han_task(graph_of(name), WORLD, Plan(PATHS[name], options=options))


def trainer_step(task):
    """The trainer's loss, optimiser and, on a GPU, CUDA graph."""
    return replayed(training_step(lambda: task.loss(None), Adam(task.model.parameters(), **ADAM)))


def user_step(model, inputs, labels, **adam):
    """A loop as users write it: logits, torch's loss on the training nodes, and torch's Adam."""
    rows, y = labels.split.train, labels.y[labels.split.train]
    optimiser = torch.optim.Adam(model.parameters(), **ADAM, **adam)
    return training_step(lambda: torch.nn.functional.cross_entropy(model(*inputs)[rows], y), optimiser)


class PyGHAN(torch.nn.Module):
    def __init__(self, x, edges, classes, options):
        super().__init__()
        ((self.kind, rows),) = x.items()
        pyg = pytest.importorskip("torch_geometric.nn")
        width, metadata = options.heads * options.width, ([self.kind], list(edges))
        self.conv = pyg.HANConv(rows.shape[1], width, metadata, heads=options.heads, dropout=options.dropout)
        self.classifier = torch.nn.Linear(width, classes)

    def forward(self, x, edges):
        return self.classifier(self.conv(x, edges)[self.kind])


def pyg_inputs(task):
    kind = task.target
    x = {kind: task.graph.x[kind].to_dense().to(DEVICE)}
    return x, {(kind, path, kind): adjacency.edge_index() for path, adjacency in task.adjacencies.items()}


def pyg_steps(task, *forms):
    x, edges = pyg_inputs(task)
    torch.compiler.reset()

    def step(form):
        model = PyGHAN(x, edges, task.model.classes, task.model.options).to(DEVICE)
        model = torch.compile(model) if "compiled" in form else model
        if "CUDA graph" in form:
            return replayed(user_step(model, (x, edges), task.labels, fused=True, capturable=True))
        return user_step(model, (x, edges), task.labels)

    return {form: step(form) for form in forms}


def our_steps(name, **options):
    task, other = task_of(name, **options), task_of(name, **options)
    eager = user_step(other.model, (other.x, other.adjacencies), other.labels)
    return task, {"trainer": trainer_step(task), "eager module": eager}


@pytest.mark.parametrize("name", GPU_TARGETS)
def test_step(race, name):
    task, steps = our_steps(name, **pyg_form())
    if ON_GPU:
        eager = [] if name == "mag-like" else ["PyG"]  # which needs more than 80 GiB there
        steps |= pyg_steps(task, *eager, "PyG compiled", "PyG compiled, CUDA graph")
        race(steps, faster={"PyG compiled": GPU_TARGETS[name], "PyG compiled, CUDA graph": 1.7})
    else:
        race(steps | pyg_steps(task, "PyG"), faster={"PyG": CPU_TARGETS.get(name, 1)})


@pytest.mark.parametrize("name", ["acm", "dblp"])
def test_step_without_edge_dropout(race, name):
    peer = "PyG compiled" if ON_GPU else "PyG"
    none, by_source = task_of(name, dropout=0.0, **pyg_form()), task_of(name, dropout_by="source", **pyg_form())
    for task in none, by_source:
        race({f"trainer, dropout {task.model.options.dropout}": trainer_step(task)} | pyg_steps(task, peer), {peer: 25})


@pytest.mark.parametrize(("name", "shape"), [("140 relations", SHAPES[0]), *(("imdb", x) for x in SHAPES[1:])], ids=str)
def test_step_of_another_shape(race, name, shape):
    task, steps = our_steps(name, **pyg_form(*shape))
    race(steps | pyg_steps(task, "PyG", *(["PyG, CUDA graph"] if ON_GPU else [])), faster={"PyG": 1})


@pytest.mark.parametrize("name", GPU_TARGETS)
def test_step_with_the_papers_settings(race, name):
    race(our_steps(name)[1])


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["imdb", "acm"])
def test_inference(race, name, autocast):
    task = task_of(name, **pyg_form())
    inputs = pyg_inputs(task)
    theirs = PyGHAN(*inputs, task.model.classes, task.model.options).to(DEVICE).eval()
    torch.compiler.reset()
    calls = {
        "module": functools.partial(task.model.eval(), task.x, task.adjacencies),
        "PyG": functools.partial(theirs, *inputs),
        "PyG compiled": functools.partial(torch.compile(theirs), *inputs),
    }
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16, autocast):
        race(calls, faster={"PyG": 1, "PyG compiled": 1})


def first_step_seconds():
    task = task_of("imdb", **pyg_form())
    return wall_ms(training_step(lambda: task.loss(None), Adam(task.model.parameters(), **ADAM)), DEVICE) / 1000


@needs_gpu
def test_first_step_with_a_cold_cache(benchmark, tmp_path):
    data_path("imdb.npz")
    program = "from bench.test_han import first_step_seconds; print(first_step_seconds())"
    seconds = float(benchmark.pedantic(run_python, ("-c", program), {"TRITON_CACHE_DIR": str(tmp_path)})[0])
    LINES.append(f"first step on imdb, cold cache: {seconds:.1f} s  target 10 s: {'met' if seconds < 10 else 'MISSED'}")
