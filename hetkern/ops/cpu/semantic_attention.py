"""Semantic attention on `csrc/cpu/semantic_attention.cpp`, in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.ops.padding import LINE_FLOATS, floats
from hetkern.ops.paths import Group

_native = torch.ops.hetkern_cpu
_ACTIVATIONS = {"none": 0, "relu": 1, "elu": 2}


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
    flat, scorer, kept = [count for group in groups for count in group], [], []
    paths, dtype, messages = sum(flat[::2]), messages.dtype, floats(messages)
    if given is None and paths > len(groups):
        scorer = [floats(weight), floats(hidden_bias), floats(query)]
        units = query.shape[0] + -query.shape[0] % LINE_FLOATS
        kept = [messages.new_empty(messages.shape[0], units), messages.new_empty(paths, units)]
        beta = messages.new_empty(paths)
    else:  # a type's only path has weight 1
        beta = messages.new_ones(paths) if given is None else floats(given).clone()
    out, bias = messages.new_empty(sum(flat[1::2]), messages.shape[1]), None if bias is None else floats(bias)
    _native.semantic_attention_fwd(flat, messages, bias, _ACTIVATIONS[activation], scorer, kept, beta, out)
    return (out.to(dtype), beta), (bias, beta, *scorer, *kept)


def semantic_attention_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Sequence[bool], messages: Tensor, *arguments: Any
) -> tuple[Tensor | None, ...]:
    messages, (grad, direct), (bias, beta), scorer = floats(messages), map(floats, grads), kept[:2], kept[2:5]
    *parameters, groups, activation = arguments[2:]
    inputs = [count for group in groups for count in group], messages, bias, _ACTIVATIONS[activation]
    d_beta = direct.clone() if scorer or needed[2] else None
    d_messages, d_bias = torch.empty_like(messages), None if bias is None else torch.empty_like(bias)
    d_scorer = [torch.empty_like(x) for x in scorer]
    _native.semantic_attention_bwd(*inputs, scorer, kept[5:], beta, grad, d_beta, d_messages, d_bias, d_scorer)
    d_parameters: Sequence[Any] = d_scorer or [x if x is None else torch.zeros_like(x) for x in parameters]
    return d_messages, d_bias, d_beta if needed[2] else None, *d_parameters
