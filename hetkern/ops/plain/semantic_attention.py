"""Semantic attention in plain, differentiable torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.ops.paths import Group
from hetkern.ops.plain.path_scores import stacked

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
    """z, from messages [paths, nodes, width] and a bias [paths, width]."""
    return ACTIVATIONS[activation](messages if bias is None else messages + bias[:, None])


def node_scores(z: Tensor, scorer: Scorer) -> Tensor:
    """[paths, nodes], in float32 or better."""
    hidden = torch.nn.functional.linear(z, scorer.weight, scorer.bias).tanh_()
    return (hidden @ scorer.query).to(torch.promote_types(z.dtype, torch.float32))


def combine(z: Tensor, weights: Tensor) -> Tensor:
    """[nodes, width]: the sum over paths, with weights [paths] or [paths, nodes]."""
    return (z * weights.to(z.dtype)[(..., None, None) if weights.dim() == 1 else (..., None)]).sum(0)


def semantic_attention(
    messages: Tensor, groups: Sequence[Group], scorer: Scorer | Tensor, bias: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    counts = [group.paths for group in groups]
    parts = messages.split([group.paths * group.nodes for group in groups]) if len(groups) > 1 else [messages]
    biases = [None] * len(groups) if bias is None else bias.split(counts)
    given = scorer.split(counts) if isinstance(scorer, Tensor) else None
    outs, weights = [], []
    for nth, (group, part, own_bias) in enumerate(zip(groups, parts, biases, strict=True)):
        z = activated(part.unflatten(0, group), own_bias, activation)
        if given is None:
            weights.append((node_scores(z, scorer).sum(1) / max(group.nodes, 1)).softmax(0))  # type: ignore[arg-type]
        else:
            weights.append(given[nth])
        outs.append(combine(z, weights[-1]))
    return stacked(outs), stacked(weights)
