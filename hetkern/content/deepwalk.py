"""DeepWalk (Perozzi et al., KDD 2014) with negative sampling, trained a batch of whole walks at a time."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from hetkern.graph.edge_softmax import add_rows
from hetkern.ops.plain.draws import draws, key_of
from hetkern.sampling.checks import whole_number
from hetkern.sampling.walks import NegativeSampler, WalkGraph, random_walks

# By default a graph gets ten walks a node, or as many as fit in this number.
_ENOUGH_WALKS = 1 << 22
# Walks in a step: the most whose vectors stay in a CPU's cache, and enough to fill a GPU.
_CPU_BATCH, _GPU_BATCH = 256, 16384
_STEPS_A_PASS = 64
_SHARED_NEGATIVES = 18
_FIRST_NORM = 0.1
# A node that stands more often than this in a step takes no longer a step for it. Hubs would diverge otherwise.
_FULL_STEPS = 4


@torch.no_grad()
def deepwalk(
    walker: WalkGraph,
    dim: int = 128,
    *,
    walks: int | None = None,
    length: int = 30,
    window: int = 5,
    negatives: int = 5,
    lr: float = 0.05,
    seed: int = 0,
) -> Tensor:
    """[walker.size, dim]: vectors that are alike for nodes that meet on walks. A node with no edge gets zeros.

    The objective is word2vec's, in expectation. All places of a walk share their negatives, so a step is three
    batched matrix products, with no locks and no races: a seed gives the same bits on the same device.

    Args:
        walker: the graph, and the device to train on.
        walks: from each node; by default 10, falling to 1 as the graph grows from 420,000 to 4 million nodes.
        length: of a walk, in nodes.
        window: the farthest that a context is from its centre. Nearer ones weigh more.
        negatives: their weight, for each context.
        lr: the first learning rate, which falls linearly to 0.
    """
    dim, length = whole_number("dim", dim, 1), whole_number("length", length, 2)
    if not 0 < lr <= 1:
        raise ValueError(f"lr must be above 0 and at most 1, got {lr}")
    device, linked = walker.device, walker.degrees() > 0
    nodes = linked.nonzero().flatten()
    if walks is None:
        walks = min(10, max(1, _ENOUGH_WALKS // max(len(nodes), 1)))
    walks = whole_number("walks", walks, 1)
    shared = min(_SHARED_NEGATIVES, length)
    pairs = _pair_weights(length, shared, whole_number("window", window, 1), whole_number("negatives", negatives, 1))
    generator = torch.Generator(device).manual_seed(key_of("walk vectors", seed))
    vectors = torch.empty(walker.size, dim, device=device).normal_(0, _FIRST_NORM / dim**0.5, generator=generator)
    model, draw_negatives = _SkipGram(vectors.mul_(linked[:, None]), pairs.to(device)), NegativeSampler(walker)
    batch = min(1 + len(nodes) // _STEPS_A_PASS, _CPU_BATCH if device.type == "cpu" else _GPU_BATCH)
    done = 0
    for nth in range(walks if len(nodes) else 0):
        order = nodes[draws(key_of("walk order", seed, nth), len(nodes), device).argsort()]
        for starts in order.split(batch * _STEPS_A_PASS):
            key = key_of("deepwalk", seed, done)
            walked = random_walks(walker, starts, length, key).long()
            contexts = torch.cat([walked, draw_negatives(walked[:, :shared], key)], 1)
            for part in contexts.split(batch):
                model.descend(part, lr * (1 - done / (walks * len(nodes))))
                done += len(part)
    return vectors


def _pair_weights(length: int, shared: int, window: int, negatives: int) -> Tensor:
    """[length, length + shared]: how often word2vec would train each place of a walk on each context or negative."""
    gaps = (torch.arange(length)[:, None] - torch.arange(length)).abs()
    near = ((window + 1 - gaps) / window).clamp(min=0).fill_diagonal_(0)
    return torch.cat([near, (near.sum(1, keepdim=True) * negatives / shared).expand(-1, shared)], 1)


class _SkipGram:
    """Gradient descent on the weighted logistic loss of each (place, context or negative) of some walks."""

    def __init__(self, vectors: Tensor, pair_weights: Tensor) -> None:
        self.inner, self.outer, self.pair_weights = vectors, torch.zeros_like(vectors), pair_weights
        self.length, columns = pair_weights.shape
        self.targets = (torch.arange(columns, device=vectors.device) < self.length).float()
        self.counts = vectors.new_zeros(len(vectors), dtype=torch.int32)

    def descend(self, contexts: Tensor, lr: float) -> None:
        """`contexts` is [walks, length + shared]: each walk, then its negatives, with -1 after a dead end."""
        walks = contexts[:, : self.length]
        (centres, centre_rates), (others, other_rates) = self._rated(walks, lr), self._rated(contexts, lr)
        inner, outer = embedding(centres, self.inner), embedding(others, self.outer)
        pull = torch.sub(self.targets, (inner @ outer.mT).sigmoid_()).mul_(self.pair_weights)
        pull.mul_((walks >= 0).float()[:, :, None]).mul_((contexts >= 0).float()[:, None])
        add_rows(self.inner, centres.flatten(), ((pull * centre_rates[:, :, None]) @ outer).flatten(0, 1))
        add_rows(self.outer, others.flatten(), (pull.mul_(other_rates[:, None]).mT @ inner).flatten(0, 1))

    def _rated(self, nodes: Tensor, lr: float) -> tuple[Tensor, Tensor]:
        """The nodes with 0 in the place of -1, and the learning rate of each."""
        rows = nodes.clamp(min=0).flatten()
        counts = self.counts.index_add_(0, rows, (nodes >= 0).int().flatten()).index_select(0, rows)
        self.counts.index_fill_(0, rows, 0)
        return rows.view(nodes.shape), (lr * _FULL_STEPS / counts.clamp(min=_FULL_STEPS)).view(nodes.shape)
