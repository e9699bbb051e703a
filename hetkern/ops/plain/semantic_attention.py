"""Semantic attention in plain, differentiable torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.ops.paths import Group
from hetkern.ops.stacked import stacked

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "elu": torch.nn.functional.elu,
    "relu": torch.relu,
    "none": lambda x: x,
}


class Scorer(NamedTuple):
    """A node's score on a path is query . tanh(weight @ z + bias)."""

    weight: Tensor  # [hidden, width]
    bias: Tensor  # [hidden]
    query: Tensor  # [hidden]


def activated(messages: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """z in float32 or better, from messages [paths, nodes, width] and a bias [paths, width]."""
    messages = messages.to(torch.promote_types(messages.dtype, torch.float32))
    return ACTIVATIONS[activation](messages if bias is None else messages + bias[:, None])


def node_scores(z: Tensor, scorer: Scorer) -> Tensor:
    """[paths, nodes]."""
    weight, bias, query = (parameter.to(z.dtype) for parameter in scorer)
    hidden = torch.nn.functional.linear(z.flatten(0, 1), weight, bias).tanh_()
    return (hidden @ query).to(z.dtype).view(z.shape[:2])


def mean_weights(scores: Tensor) -> Tensor:
    """beta [paths] from the scores [paths, nodes] of all nodes, which may be none."""
    return (scores.sum(1) / max(scores.shape[1], 1)).softmax(0)


def combine(z: Tensor, weights: Tensor) -> Tensor:
    """[nodes, width]: the sum over paths, with weights [paths] or [paths, nodes]."""
    return (z * (weights[:, None, None] if weights.dim() == 1 else weights[..., None])).sum(0)


def semantic_attention(
    messages: Tensor,
    bias: Tensor | None,
    given: Tensor | None,
    weight: Tensor,
    hidden_bias: Tensor,
    query: Tensor,
    groups: Sequence[Group],
    activation: str,
) -> tuple[Tensor, Tensor]:
    """The embeddings and beta, which is `given` or else follows from the scorer's three parameters."""
    parts = messages.split([group.paths * group.nodes for group in groups]) if len(groups) > 1 else [messages]
    outs, weights, first = [], [], 0
    for group, part in zip(groups, parts, strict=True):
        own, first = slice(first, first + group.paths), first + group.paths
        z = activated(part.unflatten(0, tuple(group)), None if bias is None else bias[own], activation)
        if given is None:
            # A path that is alone has weight 1 whatever its score. Scoring no node still gives gradients, of 0.
            scored = z if group.paths > 1 else z.detach()[:, :0]
            weights.append(mean_weights(node_scores(scored, Scorer(weight, hidden_bias, query))))
        else:
            weights.append(given[own].to(z.dtype))
        outs.append(combine(z, weights[-1]))
    return stacked(outs).to(messages.dtype), stacked(weights)
