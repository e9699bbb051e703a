"""Semantic attention on `csrc/cpu/semantic_attention.cpp`, in float32.

Each product names its output, which keeps autocast from lowering it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hetkern.ops.padding import floats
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
    flat, z, hidden, means = [count for group in groups for count in group], torch.empty_like(messages), None, None
    _native.semantic_activate(flat, messages, None if bias is None else floats(bias), _ACTIVATIONS[activation], z)
    beta = z.new_ones(sum(flat[::2])) if given is None else floats(given).clone()
    if given is None and beta.shape[0] > len(groups):  # a type's only path has weight 1
        hidden, means = z.new_empty(z.shape[0], query.shape[0]), z.new_empty(beta.shape[0], query.shape[0])
        torch.addmm(hidden_bias.float(), z, weight.float().T, out=hidden)
        _native.semantic_weigh(flat, hidden, floats(query), means, beta)
    out = z.new_empty(sum(flat[1::2]), z.shape[1])
    _native.semantic_combine(flat, z, beta, out)
    return (out, beta), (z, beta, hidden, means)


def semantic_attention_bwd(
    grads: Sequence[Tensor], kept: Any, needed: Sequence[bool], *arguments: Any
) -> tuple[Tensor | None, ...]:
    (grad, direct), (z, beta, hidden, means) = grads, kept
    _, bias, _, weight, hidden_bias, query, groups, activation = arguments
    flat, d_beta = [count for group in groups for count in group], torch.empty_like(beta)
    if hidden is not None or needed[2]:
        _native.semantic_combine_bwd(flat, grad, z, d_beta)
        d_beta += direct
    if hidden is None:
        d_z = torch.zeros_like(z)
        d_scorer = [x if x is None else torch.zeros_like(x) for x in (weight, hidden_bias, query)]
    else:
        d_hidden = torch.empty_like(hidden)
        _native.semantic_weigh_bwd(flat, hidden, floats(query), beta, d_beta, d_hidden)
        d_z = torch.mm(d_hidden, weight.float(), out=torch.empty_like(z))
        d_weight = torch.mm(d_hidden.T, z, out=z.new_empty(weight.shape))
        d_scorer = [d_weight, d_hidden.sum(0), torch.mv(means.T, d_beta, out=z.new_empty(query.shape))]
    d_bias = None if bias is None else z.new_empty(bias.shape)
    _native.semantic_activate_bwd(flat, grad, z, beta, _ACTIVATIONS[activation], d_z, d_bias)
    return d_z, d_bias, d_beta if needed[2] else None, *d_scorer
