"""Launches the kernels of semantic attention: two forward and two backward, for any number of paths and types."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.kernels.semantic_kernels import semantic_bwd_kernel, semantic_combine_kernel, semantic_sums_kernel
from hetkern.kernels.tiles import cdiv, linear_shape, listing, new_partial, padded, programs, totals
from hetkern.ops.paths import Group


def semantic_attention_fwd(
    messages: Tensor,
    bias: Tensor | None,
    given: Tensor | None,
    weight: Tensor,
    hidden_bias: Tensor,
    query: Tensor,
    groups: tuple[Group, ...],
    activation: str,
) -> tuple[Any, Any]:
    listed = listing(groups, messages.device, lambda: _list(groups))
    paths, inputs = listed.shape[0] // 5, (messages, None if bias is None else bias.contiguous())
    scorer = _scorer(given, (weight, hidden_bias, query), groups)
    out = messages.new_empty(sum(group.nodes for group in groups), messages.shape[1])
    with torch.cuda.device_of(messages):
        sums = None
        if scorer is not None:
            sums = _sums(inputs, scorer, None, listed, groups, activation)
            beta = torch.empty_like(sums)
        elif given is not None:
            beta = given.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        else:
            beta = messages.new_ones(paths, dtype=torch.float32)
        shape = {key: value for key, value in _shape(messages, None).items() if key in ("W", "WP", "ROWS")}
        count = programs(sum(cdiv(group.nodes, shape["ROWS"]) for group in groups), messages.device, each=16)
        semantic_combine_kernel[(count,)](
            inputs, sums, beta, listed, out, paths, ACTIVATION=activation, PATHS=_most_paths(groups), **shape
        )
    return (out, beta), (listed, beta)


def semantic_attention_bwd(
    grads: Sequence[Tensor],
    kept: Any,
    needed: Sequence[bool],
    messages: Tensor,
    bias: Tensor | None,
    given: Tensor | None,
    weight: Tensor,
    hidden_bias: Tensor,
    query: Tensor,
    groups: tuple[Group, ...],
    activation: str,
) -> tuple[Tensor | None, ...]:
    (grad, d_beta), (listed, beta) = grads, kept
    inputs = messages, None if bias is None else bias.contiguous()
    scorer = _scorer(given, (weight, hidden_bias, query), groups)
    shape = _shape(messages, scorer, backward=True)
    sizes = [*(part.numel() for part in scorer or ()), *([] if bias is None else [bias.numel()])]
    count = programs(_tiles(groups, shape), messages.device, each=8 if scorer is None else 2)
    d_messages, partial = torch.empty_like(messages), new_partial(count, sizes, messages) if sizes else None
    with torch.cuda.device_of(messages):
        through_out = _sums(inputs, None, grad, listed, groups, activation) if scorer or needed[2] else d_beta
        semantic_bwd_kernel[(count if partial is None else partial.shape[0],)](
            grad,
            (through_out, d_beta),
            inputs,
            scorer,
            beta,
            listed,
            d_messages,
            partial,
            0 if partial is None else partial.shape[1],
            beta.shape[0],
            ACTIVATION=activation,
            PATHS=_most_paths(groups),
            **shape,
        )
    sums = [] if partial is None else totals(partial, sizes)
    d_bias = None if bias is None else sums[-1].view(bias.shape)
    if given is not None:
        return d_messages, d_bias, through_out + d_beta if needed[2] else None, None, None, None
    if scorer is None:
        sizes = [weight.numel(), hidden_bias.numel(), query.numel()]
        sums = weight.new_zeros(sum(sizes)).split(sizes)
    return d_messages, d_bias, None, sums[0].view(weight.shape), sums[1], sums[2]


def _scorer(given: Tensor | None, parameters: tuple[Tensor, ...], groups: tuple[Group, ...]) -> Any:
    """None where no score is needed: beta is given, or each path is alone and has weight 1."""
    if given is not None or all(group.paths == 1 for group in groups):
        return None
    return tuple(parameter.contiguous() for parameter in parameters)


def _sums(inputs: Any, scorer: Any, grad: Tensor | None, listed: Tensor, groups: Any, activation: str) -> Tensor:
    messages, paths = inputs[0], listed.shape[0] // 5
    shape = _shape(messages, scorer)
    count = programs(_tiles(groups, shape), messages.device, each=8 if scorer is None else 3)
    partial = messages.new_empty(paths, count, dtype=torch.float32)
    semantic_sums_kernel[(count,)](inputs, scorer, grad, listed, partial, paths, ACTIVATION=activation, **shape)
    return partial.sum(1)


def _shape(messages: Tensor, scorer: Any, backward: bool = False) -> dict[str, Any]:
    if scorer is not None:
        return linear_shape(messages, scorer[0].shape[0], backward)
    shape = linear_shape(messages, 0, backward)
    return shape | {"ROWS": min(64, 2048 // shape["WP"])}  # smaller tiles let more programs wait on memory at once


def _tiles(groups: tuple[Group, ...], shape: dict[str, Any]) -> int:
    return sum(group.paths * cdiv(group.nodes, shape["ROWS"]) for group in groups)


def _most_paths(groups: tuple[Group, ...]) -> int:
    return padded(max(group.paths for group in groups), 32)


def _list(groups: tuple[Group, ...]) -> list[int]:
    numbers: list[int] = []
    first = first_out = 0
    for paths, nodes in groups:
        start = len(numbers) // 5
        for _ in range(paths):
            numbers += first, nodes, first_out, start, start + paths
            first += nodes
        first_out += nodes
    return numbers
