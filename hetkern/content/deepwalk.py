"""DeepWalk (Perozzi et al., KDD 2014) with negative sampling, trained a batch of whole walks at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding

from hetkern.graph.indexing import whole_number
from hetkern.graph.repeated_rows import add_rows
from hetkern.ops.plain.draws import draws, key_of
from hetkern.sampling.walks import NegativeSampler, WalkGraph, random_walks

# By default a graph gets ten walks a node, or as many as fit in this number.
_ENOUGH_WALKS = 1 << 22
# Walks in a step: the most whose vectors stay in a CPU's cache, and enough to fill a GPU.
_CPU_BATCH, _GPU_BATCH = 256, 16384
_STEPS_A_PASS = 64
_SHARED_NEGATIVES = 18
_FIRST_NORM = 0.3


@torch.no_grad()
def deepwalk(
    walker: WalkGraph,
    dim: int = 128,
    *,
    walks: int | None = None,
    length: int = 30,
    window: int = 5,
    negatives: int = 5,
    lr: float = 0.5,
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
        lr: Adagrad's learning rate, which is the length of a vector's first step.
    """
    dim, length = whole_number("dim", dim, 1), whole_number("length", length, 2)
    if not 0 < lr < math.inf:
        raise ValueError(f"lr must be finite and above 0, got {lr}")
    device, linked = walker.device, walker.degrees() > 0
    nodes = linked.nonzero().flatten()
    if walks is None:
        walks = min(10, max(1, _ENOUGH_WALKS // max(len(nodes), 1)))
    walks = whole_number("walks", walks, 1)
    shared = min(_SHARED_NEGATIVES, length)
    pairs = _pair_weights(length, shared, whole_number("window", window, 1), whole_number("negatives", negatives, 1))
    generator = torch.Generator().manual_seed(key_of("walk vectors", seed))
    vectors = torch.empty(walker.size, dim).normal_(0, _FIRST_NORM / dim**0.5, generator=generator).to(device)
    inner, outer = _Table(vectors.mul_(linked[:, None]), lr), _Table(torch.zeros_like(vectors), lr)
    pairs, draw_negatives = pairs.to(device), NegativeSampler(walker)
    batch = min(1 + len(nodes) // _STEPS_A_PASS, _CPU_BATCH if device.type == "cpu" else _GPU_BATCH)
    for nth in range(walks if len(nodes) else 0):
        order = nodes[draws(key_of("walk order", seed, nth), len(nodes), device).argsort()]
        for part, starts in enumerate(order.split(batch * _STEPS_A_PASS)):
            key = key_of("deepwalk", seed, nth, part)
            walked = random_walks(walker, starts, length, key).long()
            for contexts in torch.cat([walked, draw_negatives(walked[:, :shared], key)], 1).split(batch):
                _step(inner, outer, contexts, pairs)
    return vectors


def _pair_weights(length: int, shared: int, window: int, negatives: int) -> Tensor:
    """[length, length + shared]: how often word2vec would train each place of a walk on each context or negative."""
    gaps = (torch.arange(length)[:, None] - torch.arange(length)).abs()
    near = ((window + 1 - gaps) / window).clamp(min=0).fill_diagonal_(0)
    return torch.cat([near, (near.sum(1, keepdim=True) * negatives / shared).expand(-1, shared)], 1)


class _Table:
    """Vectors under Adagrad, with one rate for each. Plain descent diverges on a node that stands often in a step."""

    def __init__(self, vectors: Tensor, lr: float) -> None:
        self.vectors, self.lr, self.squares = vectors, lr, vectors.new_full((len(vectors),), 1e-12)

    def ascend(self, nodes: Tensor, gradients: Tensor) -> None:
        nodes, gradients = nodes.flatten(), gradients.flatten(0, 1)
        squares = add_rows(self.squares, nodes, gradients.norm(dim=1).square_()).index_select(0, nodes)
        add_rows(self.vectors, nodes, gradients.mul_(squares.rsqrt_().mul_(self.lr)[:, None]))


def _step(inner: _Table, outer: _Table, contexts: Tensor, pair_weights: Tensor) -> None:
    """Raises the log-likelihood of `contexts`: [walks, length + shared], each walk and then its negatives."""
    length, columns = pair_weights.shape
    present, contexts = (contexts >= 0).float(), contexts.clamp(min=0)
    centres, others = embedding(contexts[:, :length], inner.vectors), embedding(contexts, outer.vectors)
    targets = (torch.arange(columns, device=contexts.device) < length).float()
    pull = torch.sub(targets, (centres @ others.mT).sigmoid_()).mul_(pair_weights)
    pull.mul_(present[:, :length, None]).mul_(present[:, None])
    inner.ascend(contexts[:, :length], pull @ others)
    outer.ascend(contexts, pull.mT @ centres)
