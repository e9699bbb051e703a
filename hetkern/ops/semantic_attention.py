"""Bias, activation and semantic attention over the meta-paths that end in each node type."""

from collections.abc import Sequence

from torch import Tensor

from hetkern.ops.checks import check_tensor
from hetkern.ops.fused import WIDEST_TILE, dense_backend, run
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
        backend: "triton", "cpu" or "torch"; by default the fastest for the tensors' device.

    Returns:
        [nodes of all types, width] and beta [paths], both differentiable.
    """
    if activation not in plain.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(map(repr, plain.ACTIVATIONS))}, got {activation!r}")
    if not groups or any(paths < 1 or nodes < 0 for paths, nodes in groups):
        raise ValueError(f"groups must be one or more (paths >= 1, nodes >= 0), got {groups}")
    paths, device = sum(group.paths for group in groups), messages.device
    check_tensor("messages", messages, (sum(group.paths * group.nodes for group in groups), "width"), device)
    width = messages.shape[1]
    if bias is not None:
        check_tensor("bias", bias, (paths, width), device)
    if isinstance(scorer, Tensor):
        check_tensor("scorer", scorer, (paths,), device)
        tensors: tuple[Tensor | None, ...] = (messages.contiguous(), bias, scorer, None, None, None)
    else:
        check_tensor("scorer.weight", scorer.weight, ("hidden", width), device)
        check_tensor("scorer.bias", scorer.bias, (scorer.weight.shape[0],), device)
        check_tensor("scorer.query", scorer.query, (scorer.weight.shape[0],), device)
        tensors = (messages.contiguous(), bias, None, *scorer)
    name = dense_backend(backend, messages, suits=width <= WIDEST_TILE, has_cpu=True)
    out, beta = run("semantic_attention", name, plain.semantic_attention, tensors, tuple(groups), activation)
    return out, beta
