import dataclasses

import pytest
import torch

from hetkern import HeteroGraph
from hetkern.benchmark.timing import peak_mib
from hetkern.nn import HetGNN
from hetkern.sampling import NeighbourTable, WalkGraph, restart_neighbours
from hetkern.training.checkpoint import Checkpoint
from hetkern.training.hetgnn import embed_nodes
from hetkern.training.task import Settings
from hetkern.training.world import World, choose_device
from tests.support import DEVICES, assert_near, needs_gpu
from tests.training.hetgnn.ranks import results
from tests.training.hetgnn.support import outcome_of, trainer_for
from tests.training.launch import each_job, running_ranks
from tests.training.tasks import assert_same_bits, small_graph

losses = pytest.mark.parametrize("loss", ["walks", "labels"])


@pytest.fixture(params=DEVICES)
def world(request):
    return World(choose_device(request.param))


@pytest.mark.parametrize("chunk", [1, 7, None])
def test_chunked_inference_equals_one_pass(world, chunk):
    task = trainer_for(small_graph(), world, dropout=0.5).task
    model, everything = task.model.encoder, {kind: range(count) for kind, count in task.graph.num_nodes.items()}
    got = embed_nodes(model, task.content, task.table, chunk=chunk)
    some = embed_nodes(model, task.content, task.table, {"paper": [5, 0, 5], "venue": []}, chunk)
    assert model.training
    want = model.eval()(task.content, task.table.block(everything, static=True).neighbours, return_weights=True)
    for whole, part, expected in zip(got, some, want, strict=True):
        for kind in expected:
            assert_near(whole[kind], expected[kind], 1e-5)
        assert_near(part["paper"], expected["paper"][[5, 0, 5]], 1e-5)
        assert not len(part["venue"])


def test_inference_holds_little_beside_its_results(world):
    nodes, dim = 20_000, 16
    walker = WalkGraph(HeteroGraph({"a": nodes}, {("a", "r", "a"): torch.randint(nodes, (2, 5 * nodes))}), world.device)
    table, content = NeighbourTable(walker, restart_neighbours(walker, visits=20)), {"a": [torch.randn(nodes, dim)] * 3}
    model, results_mib = HetGNN({"a": [dim] * 3}, dim).to(world.device), 2 * nodes * dim * 4 / 2**20
    embed_nodes(model, content, table, {"a": [0]})
    assert peak_mib(lambda: embed_nodes(model, content, table, chunk=200), world.device) < results_mib + 3


@losses
def test_resuming_within_an_epoch_gives_the_same_bits(world, loss):
    def make():
        return trainer_for(small_graph(), world, Settings(epochs=3, checkpoint_seconds=0), loss=loss, dropout=0.3)

    unbroken, saved = make(), []
    unbroken.fit(save=lambda checkpoint: saved.append(checkpoint.encode()))
    resumed = make()
    resumed.restore(Checkpoint.decode(saved[5], "saved"))
    assert_same_bits(outcome_of(resumed).embeddings, outcome_of(unbroken).embeddings)
    assert resumed.history == unbroken.history


@losses
def test_test_labels_do_not_reach_the_weights(world, loss):
    graph = small_graph()
    y, test = graph.y["paper"].clone(), graph.splits["given"].test
    y[test] = y[test].roll(1)
    assert not torch.equal(y, graph.y["paper"])
    weights = []
    for labelled in graph, dataclasses.replace(graph, y={"paper": y}):
        outcome_of(trainer := trainer_for(labelled, world, loss=loss))
        weights.append(trainer.task.model.state_dict())
    assert_same_bits(*weights)


def test_test_edges_do_not_reach_the_embeddings(world):
    graph = small_graph()
    writes = graph.edges["author", "writes", "paper"]
    clean = dataclasses.replace(graph, edges=graph.edges | {("author", "writes", "paper"): writes[:, 1::2]})
    leaky = {("author", "writes_test", "paper"): writes[:, ::2], ("paper", "by", "author"): writes[:, ::2].flip(0)}
    got = outcome_of(trainer_for(dataclasses.replace(graph, edges=graph.edges | leaky), world))
    assert_same_bits(got.embeddings, outcome_of(trainer_for(clean, world)).embeddings)
    assert list(got.metrics["links"]) == list(got.metrics["walk_vectors"]["links"]) == ["author/writes_test/paper"]


@losses
def test_several_labels_a_node_and_sparse_features(world, loss):
    outcome = outcome_of(trainer_for(small_graph(sparse=True, multilabel=True), world, loss=loss))
    assert 0 < outcome.metrics["test"]["loss"] < 2 and 0 < outcome.metrics["walk_vectors"]["test"]["loss"] < 2


def test_a_graph_without_labels_or_features_and_with_an_empty_type(world):
    graph = HeteroGraph({"a.b": 9, "training": 0, "alone": 2}, {("a.b", "r", "a.b"): torch.randint(8, (2, 20))})
    outcome = outcome_of(trainer_for(graph, world))
    assert list(outcome.metrics) == ["type_weights"]
    assert {kind: len(x) for kind, x in outcome.embeddings.items() if x.isfinite().all()} == graph.num_nodes


def test_many_types_get_all_their_neighbours_in_a_step_of_bounded_size():
    kinds = [f"t{i}" for i in range(12)]
    edges = {(kind, "r", other): torch.randint(30, (2, 60)) for kind in kinds for other in kinds}
    graph = HeteroGraph(dict.fromkeys(kinds, 30), edges, y=dict.fromkeys(kinds[:2], [0] * 30))
    task = trainer_for(graph, World(choose_device("cpu")), neighbours=None, batch_size=None).task
    assert all((found >= 0).all(1).float().mean() > 0.5 for found in task.table.neighbours.values())
    assert task.size(task.loader.batch(0, 0)) < 5200


@needs_gpu
@losses
def test_cuda_graphs_and_host_features_change_nothing(loss):
    world = World(choose_device("cuda"))
    ways = (True, False), (False, False), (True, True)
    captured, eager, hosted = (
        outcome_of(trainer_for(small_graph(), world, Settings(epochs=4, cuda_graphs=graphs), host, loss=loss))
        for graphs, host in ways
    )
    assert_same_bits(captured.embeddings, eager.embeddings)
    assert hosted.embeddings["paper"].is_cpu
    assert_near(hosted.embeddings["paper"], eager.embeddings["paper"], 1e-2)


@needs_gpu
@losses
def test_a_step_never_waits_for_the_gpu(graph, loss):
    trainer = trainer_for(graph, World(choose_device("cuda")), loss=loss)
    task = trainer.task
    task.loss(task.loader.batch(0, 0)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        task.loss(task.loader.batch(0, 1)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_job
def test_ranks_equal_one_process(tmp_path, device, size):
    with running_ranks(size, "tests.training.hetgnn.ranks", device, tmp_path / "found.pt") as ranks:
        want = results(World(choose_device(device)))
        assert [rank.wait(timeout=180) for rank in ranks] == [0] * size
    got, tolerance = torch.load(tmp_path / "found.pt"), 1e-4 if device == "cpu" else 1e-2  # TF32
    for loss, (embeddings, history) in want.items():
        assert got[loss][1] == [pytest.approx(line, rel=tolerance) for line in history], loss
        assert_near(got[loss][0]["paper"], embeddings["paper"], tolerance, name=loss)
