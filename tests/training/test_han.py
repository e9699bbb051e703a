import dataclasses
from functools import partial

import pytest
import torch
from sklearn.metrics import f1_score

from hetkern.training.checkpoint import Checkpoint
from hetkern.training.han import Plan, han_from_run, han_task, infer
from hetkern.training.job import train
from hetkern.training.labels import choose_labels
from hetkern.training.loop import Trainer
from hetkern.training.run import load_run
from hetkern.training.task import Settings
from hetkern.training.world import World, choose_device
from tests.support import DEVICES, assert_near, needs_gpu, usable
from tests.training.tasks import PATHS, assert_same_bits, small_graph

PLANS = {
    "whole": Plan(PATHS, options={"layers": 2}),
    "source dropout": Plan(PATHS[:2], options={"dropout_by": "source"}, instances=True),
    "sampled": Plan(PATHS, options={"layers": 2}, fanout=[3], batch_size=7),
    "one sampled layer": Plan(PATHS[:3], fanout=[3], batch_size=7),
}


def trainer_on(graph, plan, device="cpu", **settings):
    torch.manual_seed(0)
    world = World(choose_device(device))
    return Trainer(han_task(graph, world, plan), Settings(**{"epochs": 5} | settings), world)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("name", PLANS)
def test_the_saved_model_gives_the_saved_embeddings_and_scores(tmp_path, name, multilabel, device):
    graph = small_graph(sparse=multilabel, multilabel=multilabel)
    graph.save(tmp_path / "graph.npz")
    train(partial(han_task, plan=PLANS[name]), tmp_path / "graph.npz", tmp_path, Settings(epochs=5), device=device)
    run = load_run(tmp_path)
    model = han_from_run(run)
    assert model.layers[-1].semantic.has_stored
    z = infer(model, graph, instances=run.config["instances"]).embeddings["paper"]
    assert_near(z, run.embeddings["paper"], 1e-5)
    test = graph.splits["given"].test
    logits = model.classifier(z[test])
    predicted = logits > 0 if multilabel else logits.argmax(1)
    want = f1_score(graph.y["paper"][test], predicted, average="macro", zero_division=0)
    assert run.metrics["test"]["macro_f1"] == pytest.approx(want)
    if "sampled" not in name:
        kept = run.history[run.metrics["training"]["kept_epoch"] - 1]
        val = run.metrics["val"]
        assert (kept["val_loss"], kept["val_accuracy"]) == pytest.approx((val["loss"], val["micro_f1"]), rel=1e-5)


@pytest.mark.parametrize("name", PLANS)
def test_test_labels_do_not_reach_training(name):
    graph = small_graph()
    y, test = graph.y["paper"], graph.splits["given"].test
    changed = dataclasses.replace(graph, y={"paper": y.index_copy(0, test, (y[test] + 1) % 3)})
    one, other = (trainer_on(each, PLANS[name], epochs=2) for each in (graph, changed))
    for trainer in one, other:
        torch.manual_seed(1)
        trainer.fit()
    assert one.history == other.history


def test_a_sample_of_everything_follows_the_whole_graph():
    graph, options = small_graph(), {"dropout": 0.0, "semantic_attention": "node", "layers": 2}
    whole, sampled = (trainer_on(graph, Plan(PATHS, options=options, fanout=f)) for f in ((), [200]))
    whole.fit()
    sampled.fit()
    assert sampled.history == [pytest.approx(line, rel=1e-4) for line in whole.history]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", PLANS)
def test_resumes_to_the_same_bits(name, device):
    graph, saved = small_graph(sparse=name == "whole"), []
    unbroken = trainer_on(graph, PLANS[name], device, checkpoint_seconds=0)
    unbroken.fit(save=lambda checkpoint: saved.append(checkpoint.encode()))
    for data in saved[1], saved[6]:
        resumed = trainer_on(graph, PLANS[name], device)
        resumed.restore(Checkpoint.decode(data, "saved"))
        resumed.fit()
        assert resumed.history == unbroken.history
        assert_same_bits(resumed.task.model.state_dict(), unbroken.task.model.state_dict())


@needs_gpu
@pytest.mark.filterwarnings("error:a step waits")
@pytest.mark.parametrize("backend", usable("triton", "cuda"))
@pytest.mark.parametrize("plan", [Plan(), Plan(options={"dropout_by": "source"}), Plan(fanout=[5], batch_size=100)])
def test_cuda_graphs_change_no_bit(graph, plan, backend):
    plan, histories = dataclasses.replace(plan, backend=backend), []
    for cuda_graphs in False, True:
        trainer = trainer_on(graph, plan, "cuda", epochs=8, cuda_graphs=cuda_graphs)
        trainer.fit()
        histories.append(trainer.history)
    assert trainer.task.static and histories[0] == histories[1]


def test_a_graph_without_splits_gets_one_of_its_labelled_nodes():
    graph = small_graph()
    graph = dataclasses.replace(graph, splits={}, y={"paper": graph.y["paper"].index_fill(0, torch.arange(11), -1)})
    split = choose_labels(graph).split
    assert [len(ids) for ids in split] == [18, 6, 6]
    assert torch.cat(split).sort().values.tolist() == list(range(11, 41))


@pytest.mark.parametrize("name", PLANS)
def test_empty_validation_and_test_sets(name):
    graph = dataclasses.replace(small_graph(), splits={"only": ([1, 2, 3], [], [])})
    trainer = trainer_on(graph, PLANS[name], epochs=2)
    trainer.fit()
    with torch.no_grad():
        assert list(trainer.task.finish().metrics) == ["semantic_weights"]
    assert list(trainer.history[-1]) == ["epoch", "loss"]
