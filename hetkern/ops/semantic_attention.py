"""Bias, activation and semantic attention over the meta-paths that end in each node type."""

from collections.abc import Sequence

from torch import Tensor

from hetkern.ops.paths import Group
from hetkern.ops.plain import semantic_attention as plain
from hetkern.ops.plain.semantic_attention import Scorer


def semantic_attention(
    messages: Tensor,
    groups: Sequence[Group],
    scorer: Scorer | Tensor,
    bias: Tensor | None = None,
    activation: str = "elu",
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """For each node type, the sum over its paths p of beta[p] * z[p].

        z[p] = activation(messages[p] + bias[p])
        beta = softmax over the type's paths of the mean over its nodes of query . tanh(weight @ z[p] + bias)

    Args:
        messages: [rows, width], path after path.
        groups: for each node type in turn, its number of paths and of nodes.
        scorer: the parameters of the score, or beta itself as [paths].
        bias: [paths, width].
        activation: "elu", "relu" or "none".
        backend: "triton" or "torch"; by default the fastest for the tensors' device.

    Returns:
        [nodes of all types, width] and beta [paths], both differentiable.
    """
    return plain.semantic_attention(messages, groups, scorer, bias, activation)
