import pytest
import torch
from sklearn.linear_model import LogisticRegression

from hetkern import HeteroGraph
from hetkern.training.hetgnn.links import HeldOut, held_out_scores, link_scores, recommendation_scores, split_edges
from hetkern.training.hetgnn.logistic import fit_logistic
from tests.support import DEVICES, assert_near


def pairs(edges):
    return set(map(tuple, edges.T.tolist()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("classes", [1, 3])
def test_logistic_regression_equals_scikit_learns(device, classes):
    y = torch.randint(max(classes, 2), (300,))
    x = (torch.randn(300, 6) + torch.randn(3, 6)[y]) * torch.logspace(-1, 1, 6) + 3
    theirs = LogisticRegression(tol=1e-10, max_iter=5000).fit(x.double(), y)
    weight, bias = fit_logistic((x.to(device), (y[:, None] if classes == 1 else y).to(device)), classes)
    assert_near(x @ weight.cpu().T + bias.cpu(), torch.tensor(theirs.decision_function(x.double())).view(300, -1), 5e-3)


def test_validation_picks_a_strong_penalty_for_noise_and_an_absent_class_is_never_predicted():
    train, val = ((torch.randn(60, 30), torch.randint(2, (60,))) for _ in range(2))
    (chosen, bias), (default, _) = fit_logistic(train, 3, val), fit_logistic(train, 3)
    assert chosen.norm() < default.norm() / 2
    assert (val[0] @ chosen.T + bias).argmax(1).max() == 1


def test_a_held_out_tenth_leaves_in_both_directions():
    friends = torch.randint(50, (2, 200))
    graph = HeteroGraph({"a": 50}, {("a", "friend", "a"): torch.cat([friends, friends.flip(0)], 1)})
    (relation,) = graph.edges
    train, held = split_edges(graph, ["friend", "a/friend/a"], seed=1)
    test = pairs(held[relation].test) | pairs(held[relation].test.flip(0))
    assert held[relation].test.shape[1] == graph.edges[relation].shape[1] // 10
    assert pairs(train.edges[relation]) == pairs(held[relation].train) == pairs(graph.edges[relation]) - test


def test_a_test_relation_stays_out_beside_one_named_for_training():
    edges = {("a", "likes_train", "a"): [[0, 1], [1, 2]], ("a", "likes_test", "a"): [[2], [1]]}
    train, held = split_edges(HeteroGraph({"a": 3}, edges))
    assert [pairs(own) for own in train.edges.values()] == [{(0, 1)}]
    assert pairs(held["a", "likes_test", "a"].test) == {(2, 1)}


def test_a_name_that_only_looks_like_a_test_relation_stays():
    graph = HeteroGraph({"a": 2}, {("a", "takes_test", "a"): [[0], [1]]})
    assert split_edges(graph) == (graph, {})


def test_link_scores_tell_the_papers_measure_from_the_true_auc():
    scores = link_scores(torch.tensor([3.0, 2, 1, -1]), torch.tensor([1, 1, 0, 0]))
    assert scores == pytest.approx({"balanced_accuracy": 0.75, "f1": 0.8, "auc": 1})


def test_recommendation_skips_training_edges(monkeypatch):
    monkeypatch.setattr("hetkern.training.hetgnn.links._SCORES_AT_ONCE", 40)
    sources, ends, kind = torch.randn(30, 4), torch.randn(12, 4), torch.randint(6, (30, 12))
    ranked = (sources @ ends.T).masked_fill(kind == 0, -torch.inf).topk(3).indices
    hits, wanted = (kind == 1).gather(1, ranked).sum(1), (kind == 1).sum(1)
    got = recommendation_scores(sources, ends, HeldOut((kind == 0).nonzero().T, (kind == 1).nonzero().T), 3)
    want = {"recall@3": (hits / wanted)[wanted > 0].mean(), "precision@3": (hits / 3)[wanted > 0].mean()}
    assert got == pytest.approx({name: float(value) for name, value in want.items()})


def test_held_out_links_are_found_by_embeddings_that_know_them_and_not_by_noise():
    group = torch.arange(200) // 10
    edges = ((group[:, None] == group).triu(1)).nonzero().T
    held, knowing = HeldOut(edges[:, ::2], edges[:, 1::2]), torch.eye(20)[group]
    scores = held_out_scores(knowing, knowing, held, True, 0)
    assert scores["auc"] > 0.97 and scores["recall@10"] == 1
    assert held_out_scores(*torch.randn(2, 200, 8), held, False, 0)["auc"] < 0.6
    assert held_out_scores(knowing, knowing, HeldOut(edges, edges[:, :0]), True, 0) == {}
