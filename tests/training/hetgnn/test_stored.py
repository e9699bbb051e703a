import dataclasses

import pytest
import torch

from hetkern import HeteroGraph
from hetkern.training.hetgnn import embed_graph
from hetkern.training.metrics import f1_scores
from hetkern.training.run import load_run
from tests.cli.support import run_command
from tests.support import DEVICES, assert_near

WRITES, PUBLISHED_IN = ("author", "writes", "paper"), ("paper", "published_in", "venue")
OLD = 2000


def with_papers(graph, papers):
    """The graph of these papers, in this order, each under its own name."""
    row = torch.full((graph.num_nodes["paper"],), -1).index_copy(0, papers, torch.arange(len(papers)))
    (authors, written), (published, venues) = graph.edges[WRITES], graph.edges[PUBLISHED_IN]
    edges = {WRITES: torch.stack([authors, row[written]]), PUBLISHED_IN: torch.stack([row[published], venues])}
    return HeteroGraph(
        graph.num_nodes | {"paper": len(papers)},
        {relation: pairs[:, pairs.amin(0) >= 0] for relation, pairs in edges.items()},
        x=graph.x | {"paper": graph.x["paper"][papers]},
        y={"paper": graph.y["paper"][papers]},
        ids={"paper": [f"p{paper}" for paper in papers.tolist()]},
    )


@pytest.fixture(scope="module")
def run(graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hetgnn")
    with_papers(graph, torch.arange(OLD)).save(folder / "old.npz")
    options = "--dim 16 --walks 3 --epochs 2 --batch-size 50 --lr 0.01"
    run_command("train", "hetgnn", folder / "old.npz", "--out", folder / "run", *options.split())
    return load_run(folder / "run")


@pytest.mark.parametrize("device", DEVICES)
def test_the_training_graph_gets_the_stored_embeddings(graph, run, device):
    old = with_papers(graph, torch.arange(OLD))
    found = embed_graph(run, dataclasses.replace(old, num_nodes=dict(reversed(old.num_nodes.items()))), device=device)
    for kind, embeddings in run.embeddings.items():
        assert_near(found.embeddings[kind], embeddings, 1e-5 if DEVICES == ["cpu"] else 2e-3)
    assert found.logits["paper"].shape == (OLD, 4)


def test_chosen_nodes_get_their_weights_and_neighbours(graph, run):
    old = with_papers(graph, torch.arange(OLD))
    found = embed_graph(run, old, {"paper": [7, 3]})
    assert_near(found.embeddings["paper"], embed_graph(run, old).embeddings["paper"][[7, 3]], 1e-5)
    assert found.types == ("author", "paper", "venue")
    torch.testing.assert_close(found.type_weights["paper"].sum(1), torch.ones(2))
    assert found.neighbours["paper"]["venue"][:, 0].tolist() == old.edges[PUBLISHED_IN][1, [7, 3]].tolist()


def test_new_papers_are_classified_and_old_ones_are_matched_by_name(graph, run):
    papers = torch.randperm(graph.num_nodes["paper"])
    found, new = embed_graph(run, with_papers(graph, papers)), papers >= OLD
    assert f1_scores(found.logits["paper"][new].argmax(1), graph.y["paper"][papers[new]])["macro_f1"] > 0.8
    stored = run.embeddings["paper"] - run.embeddings["paper"].mean(0)
    now = found.embeddings["paper"][~new] - run.embeddings["paper"].mean(0)
    assert torch.cosine_similarity(now, stored[papers[~new]]).mean() > 0.8


def test_a_graph_may_lack_a_type(graph, run):
    old = with_papers(graph, torch.arange(OLD))
    counts = {"paper": OLD, "venue": old.num_nodes["venue"]}
    found = embed_graph(
        run, HeteroGraph(counts, {PUBLISHED_IN: old.edges[PUBLISHED_IN]}, {"paper": old.x["paper"]}, ids=old.ids)
    )
    assert list(found.embeddings) == list(counts) and not found.type_weights["paper"][:, 1].any()


@pytest.mark.parametrize("edges", [{}, {("paper", "cites", "paper"): [[], []]}])
def test_a_run_without_edges_applies_to_old_and_new_nodes(tmp_path, edges):
    x, y = torch.randn(50, 3), torch.arange(50) % 2
    HeteroGraph({"paper": 40}, edges, {"paper": x[:40]}, {"paper": y[:40]}).save(tmp_path / "old.npz")
    more = HeteroGraph({"paper": 50}, edges, {"paper": x})
    more.save(tmp_path / "more.npz")
    options = "--loss labels --dim 8 --epochs 2 --device cpu"
    run_command("train", "hetgnn", tmp_path / "old.npz", "--out", tmp_path / "run", *options.split())
    out, _ = run_command("predict", tmp_path / "run", tmp_path / "more.npz", "--out", tmp_path / "classes.csv")
    assert "wrote 50 predictions" in out
    run = load_run(tmp_path / "run")
    assert_near(embed_graph(run, more).embeddings["paper"][:40], run.embeddings["paper"], 1e-5)
    linked = dataclasses.replace(more, edges={relation: [[0], [45]] for relation in edges})
    assert embed_graph(run, linked).embeddings["paper"].isfinite().all()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (HeteroGraph({"topic": 1}, {}), "node type 'topic', but the run knows"),
        (HeteroGraph({"venue": 24}, {("venue", "near", "venue"): [[0], [1]]}), "relation venue/near/venue"),
        (HeteroGraph({"venue": 5}, {}), "all 24 of training must keep their numbers"),
        (HeteroGraph({"paper": 1}, {}), "'paper' have ids in only one"),
        (HeteroGraph({"paper": 1}, {}, ids={"paper": ["other"]}), "shares no node"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_cannot_be_matched_is_refused(run, other, message):
    with pytest.raises(ValueError, match=message):
        embed_graph(run, other)
