import threading

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import hetkern
from hetkern.nn import HAN
from hetkern.sampling import (
    HANLoader,
    HetGNNLoader,
    MetapathSampler,
    NeighbourTable,
    SkipGramLoader,
    TripleSampler,
    WalkGraph,
    features,
    restart_neighbours,
)
from hetkern.training.capture import Captured
from tests.sampling.graphs import CITES, WRITES, every_device, links, random_graph, tiny
from tests.support import DEVICES, assert_near, needs_gpu

GRAPH = random_graph(400, 600, 3, 1500)
PATHS = {"PAP": "paper-author-paper", "cited": [CITES], "AP": [WRITES]}
SEEDS = {"author": list(range(5)), "paper": list(range(10, 30))}
WALKER = WalkGraph(GRAPH)
NEIGHBOURS = restart_neighbours(WALKER, k=3, visits=20)


def table_on(device):
    return NeighbourTable(WalkGraph(GRAPH, device), {kind: ids.to(device) for kind, ids in NEIGHBOURS.items()})


def han(batch_size=6, x=GRAPH.x, on="cpu", **options):
    return HANLoader(MetapathSampler(GRAPH, PATHS, 4, device=on), SEEDS, batch_size, x, **options)


def hetgnn(batch_size=6, x=GRAPH.x, on="cpu", **options):
    return HetGNNLoader(table_on(on), {kind: [rows] for kind, rows in x.items()}, SEEDS, batch_size, **options)


def skip_gram(batch_size=6, x=GRAPH.x, on="cpu", static=False, **options):
    content = {kind: [rows] for kind, rows in x.items()}
    return SkipGramLoader(table_on(on), content, batch_size, steps=5, static=static, **options)


every_loader = pytest.mark.parametrize("make", [han, hetgnn, skip_gram])


def mapped(tensor, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, tensor.numpy())
    return torch.from_numpy(np.load(path, mmap_mode="c"))


def values(batch):
    return [leaf.to_dense().tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_leaves(batch)]


def global_triples(batch):
    return torch.cat([batch.nodes[kind][rows] + WALKER.first[kind] for kind, rows in batch.centres.items()])[
        batch.triples
    ]


def examples(batch):
    """What a batch trains on, in global ids: its triples, or its seeds with their neighbours."""
    if getattr(batch, "triples", None) is not None:
        return global_triples(batch).T.tolist()
    seeds = [(kind, row, node) for kind, ids in batch.seeds.items() for row, node in enumerate(ids.tolist())]
    if not hasattr(batch, "blocks"):
        return [(kind, node) for kind, _, node in seeds]
    nodes, _, adjacencies = batch.blocks[0]
    return [
        (kind, node, nodes["paper"][adjacencies["PAP"].neighbours([row])[0]].tolist() if kind == "paper" else [])
        for kind, row, node in seeds
    ]


@every_loader
def test_a_batch_is_a_function_of_seed_epoch_and_step(make):
    loader, resumed = make(), make()
    first, second = list(map(values, loader)), list(map(values, loader))
    resumed.set_epoch(1, start=3)
    assert len(first) == len(loader) == 5 and first != second
    assert list(map(values, resumed)) == second[3:]
    assert values(resumed.batch(0, 2)) == first[2] != values(make(seed=1).batch(0, 2))


def test_a_data_loader_may_wrap_one_but_not_in_workers(monkeypatch):
    wrapped = torch.utils.data.DataLoader(han(), batch_size=None)
    assert len(wrapped) == 5 and list(map(values, wrapped)) == list(map(values, han()))
    monkeypatch.setattr("hetkern.sampling.loader.get_worker_info", object)
    with pytest.raises(ValueError, match="num_workers=0"):
        list(wrapped)


def test_seeds_may_be_a_mask():
    loader = HANLoader(MetapathSampler(GRAPH, PATHS), {"paper": torch.arange(600) % 250 == 1}, shuffle=False)
    assert loader.batch(0, 0).seeds["paper"].tolist() == [1, 251, 501]


@every_loader
def test_ranks_together_draw_what_one_process_does(make):
    """The last step has one seed for three ranks."""
    alone, ranks = make(6), [make(2, rank=rank, world_size=3) for rank in range(3)]
    for whole, *parts in zip(alone, *ranks, strict=True):
        assert sorted(example for part in parts for example in examples(part)) == sorted(examples(whole))
        assert {part.total for part in parts} == {whole.total} == {len(examples(whole))}


@pytest.mark.parametrize("make", [han, hetgnn])
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_has_each_seed_once(make, shuffle):
    batches = list(make(shuffle=shuffle))
    for kind, ids in SEEDS.items():
        seen = torch.cat([batch.seeds[kind] for batch in batches]).tolist()
        assert sorted(seen) == ids and (kind != "paper" or (seen != ids) == shuffle)


@every_loader
@every_device
@pytest.mark.parametrize("form", ["dense", "sparse", "mapped", "mapped sparse"])
def test_features_arrive_from_wherever_they_lie(form, device, make, tmp_path):
    dense = {kind: rows.relu().half().float() for kind, rows in GRAPH.x.items()}
    x = {kind: rows.to_sparse_csr() if "sparse" in form else rows for kind, rows in dense.items()}
    if form == "mapped":
        hetkern.HeteroGraph(GRAPH.num_nodes, {}, dense).save(tmp_path / "graph.npz", compress=False)
        half = mapped(dense["author"].half(), tmp_path)
        x = hetkern.load(tmp_path / "graph.npz", mmap=True).x | {"author": half}
    if form == "mapped sparse":
        parts = x["paper"].crow_indices().int(), x["paper"].col_indices().int(), x["paper"].values()
        x["paper"] = torch.sparse_csr_tensor(*(mapped(part, tmp_path) for part in parts), x["paper"].shape)
    for batch in make(x=x, on=device):
        nodes, rows = (batch.blocks[0].nodes, batch.x) if make is han else (batch.nodes, batch.content)
        for kind in dense:
            (got,) = tree_leaves(rows[kind])
            assert (got.device.type, got.dtype, got.layout) == (device, torch.float32, x[kind].layout)
            assert torch.equal(got.to_dense().cpu(), dense[kind][nodes[kind].cpu()])


@every_loader
def test_large_features_are_read_ahead_in_another_thread(make, monkeypatch, tmp_path):
    readers, read, ahead = [], features._rows, threading.Event()

    def watched(*arguments):
        readers.append(threading.current_thread())
        if len(readers) > 1:
            ahead.set()
        return read(*arguments)

    monkeypatch.setattr(features, "_rows", watched)
    monkeypatch.setattr(features, "_cacheable_bytes", lambda: 0)
    batches = iter(make(x={"paper": mapped(GRAPH.x["paper"], tmp_path)}))
    next(batches)
    assert ahead.wait(30) and threading.current_thread() not in readers
    batches.close()
    assert not readers[0].is_alive()


@every_device
def test_inference_mode_and_learnt_features(device, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "_cacheable_bytes", lambda: 0)
    x = {kind: mapped(rows, tmp_path) for kind, rows in GRAPH.x.items()}
    with torch.inference_mode():
        assert list(map(values, han(x=x, on=device))) == list(map(values, han()))
    learnt = torch.zeros(600, 2, requires_grad=True)
    for step, batch in enumerate(han(x={"paper": learnt}, on=device)):
        assert batch.x["paper"].requires_grad and (batch.x["paper"] == step).all()
        learnt.data += 1


@needs_gpu
@every_loader
def test_batches_are_the_same_wherever_they_are_sampled(make):
    expected = list(map(values, make()))
    for batches in list(make(on="cuda")), list(make(device="cuda")):
        assert all(leaf.is_cuda for leaf in tree_leaves(batches) if isinstance(leaf, torch.Tensor))
        assert list(map(values, batches)) == expected


@every_device
@pytest.mark.parametrize("static", [False, True])
def test_hetgnn_batches_hold_the_rows_of_the_table(static, device):
    shapes = set()
    for batch in skip_gram(2, on=device, static=static):
        shapes.add(tuple(leaf.shape for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)))
        assert static or all(len(ids.unique()) == len(ids) for ids in batch.nodes.values())
        for kind, (item,) in batch.content.items():
            assert torch.equal(item.cpu(), GRAPH.x[kind][batch.nodes[kind].cpu()])
        for centre, tables in batch.neighbours.items():
            ids = batch.nodes[centre][batch.centres[centre]].cpu() + WALKER.first[centre]
            for kind, rows in tables.items():
                assert torch.equal(torch.where(rows >= 0, batch.nodes[kind][rows], -1).cpu(), NEIGHBOURS[kind][ids])
    assert (len(shapes) == 1) == static


def test_static_batches_hold_the_same_triples():
    assert torch.equal(global_triples(skip_gram(static=True).batch(3, 1)), global_triples(skip_gram().batch(3, 1)))


def test_triples_are_balanced_window_pairs_with_negatives_of_the_context_type():
    walker, linked = WalkGraph(tiny()), links(tiny()).float()
    sampler = TripleSampler(walker, window=2)
    centres, contexts, _ = triples = sampler(300, seed=4)
    near = (linked + linked @ linked).fill_diagonal_(0) > 0
    assert {*zip(centres.flatten().tolist(), contexts.flatten().tolist(), strict=True)} == {
        *map(tuple, near.nonzero().tolist())
    }
    for (centre, context), own in zip(sampler.type_pairs, walker.type_of(triples).unbind(1), strict=True):
        assert own.tolist() == [[walker.types.index(kind)] * 300 for kind in (centre, context, context)]


def test_static_han_batches_train_as_the_others_do_also_when_captured():
    device = torch.device(DEVICES[-1])
    graph, results = GRAPH.to(device), []
    sampler = MetapathSampler(graph, PATHS, 4)
    model = HAN.from_graph(graph, PATHS, "paper", dropout=0.0)

    def gradients(batch):
        loss = model.embed(batch.x, batch.blocks)["paper"].square().sum()
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])

    for static, step in (False, gradients), (True, Captured(gradients, device)):
        batches = list(HANLoader(sampler, {"paper": range(100)}, 20, graph.x, static=static))
        assert (len({batch.x["paper"].shape for batch in batches}) == 1) == static
        results.append(torch.stack([step(batch).clone() for batch in batches]))
    assert_near(*results, 1e-3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: han(0), ValueError, "batch_size"),
        (lambda: han(rank=2, world_size=2), ValueError, "rank must be from 0 to 1"),
        (lambda: han().batch(0, 5), ValueError, "step must be from 0 to 4"),
        (lambda: han().set_epoch(0, 6), ValueError, "start"),
        (lambda: han(x={"paper": torch.ones(3, 2)}), ValueError, r"x\['paper'\] must have shape \[600, width\]"),
        (lambda: han(x={"paper": torch.ones(600, 2).to_sparse()}), TypeError, "CSR"),
        (lambda: HANLoader(MetapathSampler(GRAPH, PATHS, [2, 2]), SEEDS, static=True), ValueError, "one layer"),
        (lambda: HetGNNLoader(table_on("cpu"), GRAPH.x, SEEDS), TypeError, "list of tensors"),
        (lambda: NeighbourTable(WALKER, {"venue": NEIGHBOURS["paper"]}), IndexError, "out of range"),
        (lambda: NeighbourTable(WALKER, {"paper": NEIGHBOURS["paper"][:5]}), ValueError, "shape"),
        (lambda: NeighbourTable(WALKER, {"venue": NEIGHBOURS["venue"].flip(1)}), ValueError, "only pad the end"),
        (lambda: TripleSampler(WalkGraph(random_graph(edges=0))), ValueError, "no edges"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
