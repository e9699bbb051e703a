"""Scores of predictions and of embeddings, as fractions.

They follow scikit-learn's definitions and run in torch, on the tensors' device: importing scikit-learn takes longer
than training on a small graph does.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

KNN_SHARES = (0.2, 0.4, 0.6, 0.8)
MOST_SCORED = 5000  # embeddings are scored on a seeded sample of at most this many nodes
_NEIGHBOURS, _REPEATS, _KMEANS_TURNS = 5, 10, 300


def predict(logits: Tensor, multilabel: bool) -> Tensor:
    """int64 classes [nodes], or 0 and 1 [nodes, classes]."""
    return (logits > 0).long() if multilabel else logits.argmax(1)


def losses(logits: Tensor, labels: Tensor) -> Tensor:
    """[nodes]: cross-entropy, or for labels [nodes, classes] the mean binary cross-entropy."""
    if labels.dim() == 1:
        return F.cross_entropy(logits, labels, reduction="none")
    return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none").mean(1)


def f1_scores(predicted: Tensor, labels: Tensor) -> dict[str, float]:
    """Macro and micro F1, of classes [nodes] or of 0 and 1 [nodes, classes]."""
    if labels.dim() == 1:
        classes = int(torch.maximum(predicted.max(), labels.max())) + 1
        hits = torch.bincount(labels[predicted == labels], minlength=classes)
        named = torch.bincount(torch.cat([predicted, labels]), minlength=classes)
        hits, named = hits[named > 0], named[named > 0]
    else:
        hits, named = (predicted * labels).sum(0), (predicted + labels).sum(0)
    macro, micro = (2.0 * hits.double() / named.clamp(min=1)).mean(), 2 * int(hits.sum()) / max(int(named.sum()), 1)
    return {"macro_f1": float(macro), "micro_f1": micro}


def classifier_scores(logits: Tensor, labels: Tensor) -> dict[str, float]:
    return f1_scores(predict(logits, labels.dim() == 2), labels) | {"loss": float(losses(logits, labels).mean())}


def knn_scores(embeddings: Tensor, labels: Tensor, seed: int = 0) -> dict[str, dict[str, float]]:
    """The F1 of 5 nearest neighbours fitted on 20, 40, 60 and 80 % of these nodes, as means of 10 shuffles."""
    generator = torch.Generator().manual_seed(seed)
    points, labels = _sample(embeddings, labels, generator)
    fitted = {f"{share:.0%}": int(share * len(points)) for share in KNN_SHARES}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name, count in fitted.items() if count >= _NEIGHBOURS}
    for _ in range(_REPEATS):
        order = torch.randperm(len(points), generator=generator).to(points.device)
        for name, scores in runs.items():
            known, rest = order[: fitted[name]], order[fitted[name] :]
            scores.append(f1_scores(nearest_vote(points[known], labels[known], points[rest]), labels[rest]))
    return {name: _mean(scores) for name, scores in runs.items()}


def nearest_vote(known: Tensor, labels: Tensor, points: Tensor) -> Tensor:
    """The labels that most of each point's 5 nearest known points have. A tie goes to the lowest class."""
    votes = labels[_farness(points, known).topk(_NEIGHBOURS, largest=False, sorted=False).indices]
    if labels.dim() == 2:
        return (2 * votes.sum(1) > _NEIGHBOURS).long()
    votes = votes.sort(1).values
    return votes.gather(1, (votes[:, :, None] == votes[:, None]).sum(2).argmax(1, keepdim=True))[:, 0]


def kmeans_scores(embeddings: Tensor, labels: Tensor, seed: int = 0) -> dict[str, float]:
    """The NMI and ARI of k-means with a cluster for each class in `labels` [nodes], as means of 10 runs."""
    generator = torch.Generator().manual_seed(seed)
    points, labels = _sample(embeddings, labels, generator)
    return _mean([agreement(clusters, labels) for clusters in kmeans(points, len(labels.unique()), generator)])


def kmeans(points: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """[10, points]: the clusters of ten runs side by side, each from greedy k-means++ centres."""
    centres = _spread_centres(points, k, generator)
    clusters = _farness(points, centres).argmin(2)
    for _ in range(_KMEANS_TURNS):
        members = points.new_zeros(_REPEATS, k, len(points)).scatter_(1, clusters[:, None], 1.0)
        counts = members.sum(2, keepdim=True)
        centres = torch.where(counts > 0, members @ points / counts, centres)
        before, clusters = clusters, _farness(points, centres).argmin(2)
        if torch.equal(before, clusters):
            break
    return clusters


def agreement(clusters: Tensor, labels: Tensor) -> dict[str, float]:
    """Normalised mutual information (over the mean of the entropies) and the adjusted Rand index."""
    cells = clusters * (labels.max() + 1) + labels
    counts = [x.cpu().unique(return_counts=True)[1].double() for x in (clusters, labels, cells)]
    one, other, joint = (float(torch.special.entr(count / len(labels)).sum()) for count in counts)
    nmi = max(2 * (one + other - joint) / (one + other), 0.0) if one + other else 1.0
    one, other, joint = (float((count * (count - 1)).sum()) for count in counts)
    chance, most = one * other / max(len(labels) * (len(labels) - 1), 1), (one + other) / 2
    return {"nmi": nmi, "ari": (joint - chance) / (most - chance) if most != chance else 1.0}


def embedding_scores(embeddings: Tensor, labels: Tensor, seed: int = 0) -> dict[str, dict]:
    """The scores under "knn" and, for single labels, under "kmeans"."""
    scores: dict[str, dict] = {"knn": knn_scores(embeddings, labels, seed)}
    return scores | ({"kmeans": kmeans_scores(embeddings, labels, seed)} if labels.dim() == 1 else {})


def _spread_centres(points: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """Each centre is the best of a few points drawn by their squared distance from the centres so far."""
    draws = torch.rand(k, _REPEATS, 2 + k.bit_length(), generator=generator).to(points.device)
    norms, run = points.square().sum(1), torch.arange(_REPEATS, device=points.device)
    chosen = [(draws[0, :, 0] * len(points)).long().clamp(max=len(points) - 1)]
    nearest = (_farness(points, points[chosen[0]]).T + norms).clamp(min=0)
    for draw in draws[1:]:
        mass = nearest.cumsum(1)
        tried = torch.searchsorted(mass.contiguous(), draw * mass[:, -1:]).clamp(max=len(points) - 1)
        left = torch.minimum(nearest[:, None], (_farness(points, points[tried]).mT + norms).clamp(min=0))
        best = left.sum(2).argmin(1)
        chosen.append(tried[run, best])
        nearest = left[run, best]
    return points[torch.stack(chosen, 1)]


def _farness(points: Tensor, others: Tensor) -> Tensor:
    """[..., points, others]: squared distances, less each point's own squared norm."""
    return (points @ (-2 * others).mT).add_(others.square().sum(-1)[..., None, :])


def _sample(embeddings: Tensor, labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    chosen = torch.randperm(len(labels), generator=generator)[:MOST_SCORED]
    points = embeddings[chosen].float()
    return points - points.mean(0), labels[chosen].to(points.device)


def _mean(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: sum(run[name] for run in runs) / len(runs) for name in runs[0]}
