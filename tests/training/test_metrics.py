import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import cluster, metrics, neighbors

from hetkern.training.metrics import agreement, embedding_scores, f1_scores, kmeans, kmeans_scores, nearest_vote
from tests.support import DEVICES

pairs = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=30)


def blobs(count=300, classes=5, spread=1.0):
    labels = torch.randint(classes, (count,))
    return torch.randn(classes, 8)[labels] + spread * torch.randn(count, 8), labels


def as_bits(numbers):
    return numbers[:, None] >> torch.arange(4) & 1


@given(pairs, st.booleans())
def test_f1_is_scikit_learns(pairs, multilabel):
    predicted, labels = (as_bits(x) if multilabel else x for x in torch.tensor(pairs).T)
    want = {f"{k}_f1": metrics.f1_score(labels, predicted, average=k, zero_division=0) for k in ("macro", "micro")}
    assert f1_scores(predicted, labels) == pytest.approx(want)


@given(pairs)
def test_agreement_is_scikit_learns(pairs):
    one, other = torch.tensor(pairs).T
    want = {"nmi": metrics.normalized_mutual_info_score(other, one), "ari": metrics.adjusted_rand_score(other, one)}
    assert agreement(one, other) == pytest.approx(want, abs=1e-9)


@pytest.mark.parametrize("multilabel", [False, True])
def test_nearest_vote_is_scikit_learns(multilabel):
    points, labels = blobs(spread=2.0)
    labels = as_bits(labels) if multilabel else labels
    want = neighbors.KNeighborsClassifier(5).fit(points[:100], labels[:100]).predict(points[100:])
    assert nearest_vote(points[:100], labels[:100], points[100:]).tolist() == want.tolist()


def test_kmeans_is_as_tight_as_scikit_learns():
    points, _ = blobs(classes=12, spread=0.5)
    ours = [
        sum((points[clusters == c] - points[clusters == c].mean(0)).square().sum() for c in clusters.unique())
        for clusters in kmeans(points, 12, torch.Generator().manual_seed(0))
    ]
    theirs = [cluster.KMeans(12, n_init=1, random_state=seed).fit(points).inertia_ for seed in range(10)]
    assert sum(ours) <= 1.05 * sum(theirs)


@pytest.mark.parametrize("device", DEVICES)
def test_embedding_scores_tell_signal_from_noise(device):
    points, labels = (x.to(device) for x in blobs(spread=0.05))
    clean, noise = embedding_scores(points + 1000, labels), embedding_scores(torch.randn_like(points), labels)
    assert list(clean["knn"]) == ["20%", "40%", "60%", "80%"]
    assert clean["knn"]["40%"]["macro_f1"] == clean["kmeans"]["ari"] == 1
    assert noise["knn"]["40%"]["macro_f1"] < 0.3 and abs(noise["kmeans"]["ari"]) < 0.05


def test_few_or_equal_points():
    assert embedding_scores(torch.ones(1, 4), torch.tensor([2])) == {"knn": {}, "kmeans": {"nmi": 1, "ari": 1}}
    assert kmeans_scores(torch.ones(6, 4), torch.arange(6) % 3) == pytest.approx({"nmi": 0, "ari": 0})
