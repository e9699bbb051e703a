"""Walks, neighbour samplers and loaders on a synthetic graph with ogbn-mag's counts."""

import itertools

import pytest
import torch

from bench.support import DEVICE, ON_GPU, needs_gpu
from hetkern import HeteroGraph
from hetkern.data import synthetic
from hetkern.nn import HAN
from hetkern.sampling import (
    HANLoader,
    MetapathSampler,
    NegativeSampler,
    NeighbourTable,
    SkipGramLoader,
    WalkGraph,
    random_walks,
    restart_neighbours,
    window_pairs,
)
from hetkern.training.adam import Adam
from hetkern.training.capture import Captured

WRITES = "author", "writes", "paper"
PATHS = {"PAP": "paper-author-paper", "PFP": "paper-field-paper", "cited": [("paper", "cites", "paper")]}
BATCH = 4096


@pytest.fixture(scope="module")
def mag():
    return synthetic.mag_like(device=DEVICE)


@pytest.fixture(scope="module")
def walker(mag):
    return WalkGraph(mag)


@pytest.fixture(scope="module")
def sampler(mag):
    return MetapathSampler(mag, PATHS, fanout=20)


def some(count, size):
    return torch.randperm(count, device=DEVICE)[:size]


def papers(graph):
    return {"paper": torch.arange(graph.num_nodes["paper"])}


@pytest.mark.parametrize("caps", [None, "balanced"])
def test_restart_neighbours_of_papers_and_authors(race, mag, caps):
    """All 1.87 M nodes in 50 ms on a GPU; 250,000 starts a second on two cores."""
    walker = WalkGraph(HeteroGraph({kind: mag.num_nodes[kind] for kind in WRITES[::2]}, {WRITES: mag.edges[WRITES]}))
    starts = None if ON_GPU else some(walker.size, 100_000)
    target = None if caps else 50 if ON_GPU else 400
    race({"hetkern": lambda: restart_neighbours(walker, starts, caps=caps)}, within_ms=target)


@pytest.mark.parametrize("starts", [1000, 200_000 if ON_GPU else 10_000])
def test_restart_neighbours_of_five_types(race, walker, starts):
    starts = some(walker.size, starts)
    race(
        {
            "hetkern": lambda: restart_neighbours(walker, starts),
            "plain torch": lambda: restart_neighbours(walker, starts, backend="torch"),
        }
    )


def test_uniform_walks(race, walker):
    starts = some(walker.size, 1_000_000 if ON_GPU else 100_000)
    race(
        {
            "hetkern": lambda: random_walks(walker, starts),
            "plain torch": lambda: random_walks(walker, starts, backend="torch"),
        }
    )


def test_a_million_pairs_and_negatives(race, walker):
    walks, negatives = random_walks(walker, some(walker.size, 3704)), NegativeSampler(walker)
    race({"hetkern": lambda: negatives(window_pairs(walks)[1])})


@pytest.mark.parametrize(("seeds", "fanout"), [(64, [20]), (BATCH, [20]), (1024, [10, 10])], ids=str)
def test_metapath_blocks(race, mag, seeds, fanout):
    ours, plain = (MetapathSampler(mag, PATHS, fanout, backend=backend) for backend in (None, "torch"))
    wanted = {"paper": some(mag.num_nodes["paper"], seeds)}
    race({"hetkern": lambda: ours.sample(wanted), "plain torch": lambda: plain.sample(wanted)})


@needs_gpu
@pytest.mark.parametrize("static", [True, False], ids=["captured", "eager"])
def test_han_epoch(race, mag, sampler, static):
    """An epoch within 1 s, of which sampling takes under a third."""
    model = HAN.from_graph(mag, PATHS)
    optimizer = Adam(model.parameters(), 0.005, 0.001)
    loader = HANLoader(sampler, papers(mag), BATCH, mag.x, static=static)

    def step(batch):
        model.zero_grad()
        model.loss(batch.x, batch.blocks, mag.y["paper"][batch.seeds["paper"]]).backward()
        optimizer.step()

    def epoch(step):
        for batch in loader:
            step(batch)

    train = Captured(step, DEVICE, warmup=1) if static else step
    contenders = {"sampling and training": lambda: epoch(train), "sampling alone": lambda: epoch(id)}
    race(contenders, within_ms=1000)


@needs_gpu
def test_twenty_han_batches_from_host_features(race, mag, sampler):
    x = {"paper": mag.x["paper"].cpu()}
    ahead, bare = (HANLoader(sampler, {"paper": range(20 * BATCH)}, BATCH, features) for features in (x, None))
    race(
        {
            "fetched ahead": lambda: [len(batch) for batch in ahead],
            "x[ids].cuda()": lambda: [len(x["paper"][batch.blocks[0].nodes["paper"].cpu()].cuda()) for batch in bare],
        }
    )


def test_a_hundred_skip_gram_batches(race):
    graph = synthetic.mag_like(scale=1.0 if ON_GPU else 0.02, device=DEVICE)
    walker = WalkGraph(graph)
    loader = SkipGramLoader(NeighbourTable(walker, restart_neighbours(walker)), {"paper": [graph.x["paper"]]})
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    race({"hetkern": lambda: [len(batch) for batch in itertools.islice(batches, 100)]})
