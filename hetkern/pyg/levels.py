"""Node-level and semantic attention from projected features, as steps with one result."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.backend import kernels
from hetkern.graph.layout import Layout
from hetkern.ops.attention_passes import backward_pass, forward_pass
from hetkern.ops.checks import check_tensor
from hetkern.ops.paths import Group, Wiring
from hetkern.ops.plain.attention_weights import attention_by_edge
from hetkern.ops.plain.path_scores import path_scores
from hetkern.ops.plain.semantic_attention import semantic_attention
from hetkern.ops.scoring import Scoring, Sums
from hetkern.pyg.step import Kept, Tensors


class NodeLevel(NamedTuple):
    """`path_scores`, then `attention`, with the heads side by side in h and in the messages.

    The inputs are h [rows, heads * width], and att_src and att_dst [paths, heads, width].
    """

    layout: Layout
    wiring: Wiring
    slope: float
    dropout: float
    backend: str  # "triton" or "cpu"

    def forward(self, seed: Tensor | None, inputs: Tensors, train: bool) -> tuple[Tensors, Kept]:
        h, att_src, att_dst = inputs
        h = (h.float() if self.backend == "cpu" else h).contiguous().view(sum(self.wiring.sizes), *att_src.shape[1:])
        for name, att in ("att_src", att_src), ("att_dst", att_dst):
            check_tensor(name, att, (len(self.wiring.sources), *h.shape[1:]), h.device)
        fwd = kernels(self.backend, "path_scores").path_scores_fwd
        (sources, s_src, s_dst), listed = fwd(h, att_src, att_dst, self.wiring)
        messages, sums = forward_pass(self.layout, sources, s_src, s_dst, self._scoring(seed), None, train)
        return [messages.flatten(1)], [(h, sources, s_src, s_dst), sums or (), listed]

    def backward(self, seed: Tensor | None, inputs: Tensors, kept: Kept, grads: Tensors) -> Tensors:
        (h, sources, s_src, s_dst), sums, listed = kept
        grad, sums = grads[0].reshape(sums[0].shape).to(h.dtype), Sums(*sums)
        d_scores = backward_pass(self.layout, grad, sources, s_src, s_dst, self._scoring(seed), sums, None)[:3]
        bwd = kernels(self.backend, "path_scores").path_scores_bwd
        d_h, *d_atts = bwd(d_scores, listed, None, h, *inputs[1:], self.wiring)
        return d_h.flatten(1), *d_atts

    def twin(self, seed: Tensor | None, reached: Sequence[bool], *inputs: Tensor) -> Tensors:
        h, att_src, att_dst = inputs
        scores = path_scores(h.unflatten(1, att_src.shape[1:]), att_src, att_dst, self.wiring)
        return [attention_by_edge(self.layout, *scores, self._scoring(seed)).flatten(1)]

    def _scoring(self, seed: Tensor | None) -> Scoring:
        return Scoring(self.slope, self.dropout, seed, None, None)


class BothLevels(NamedTuple):
    """`NodeLevel`, then `semantic_attention` with a ReLU. The inputs go on with k_lin's weight and bias, and q."""

    node_level: NodeLevel
    groups: tuple[Group, ...]

    def forward(self, seed: Tensor | None, inputs: Tensors, train: bool) -> tuple[Tensors, Kept]:
        (messages,), kept = self.node_level.forward(seed, inputs[:3], train)
        (weight, bias, q), width = inputs[3:], messages.shape[1]
        check_tensor("q", q, (1, width), messages.device)
        check_tensor("k_lin.weight", weight, (width, width), messages.device)
        check_tensor("k_lin.bias", bias, (width,), messages.device)
        fwd = kernels(self.node_level.backend, "semantic_attention").semantic_attention_fwd
        arguments = self._arguments(messages, weight, bias, q)
        (rows, beta), weighed = fwd(*arguments, self.groups, "relu")
        return [rows], [(beta, *arguments), weighed, *kept]

    def backward(self, seed: Tensor | None, inputs: Tensors, kept: Kept, grads: Tensors) -> Tensors:
        (beta, *arguments), weighed, *kept = kept
        grads, needed = (grads[0].contiguous(), torch.zeros_like(beta)), [x is not None for x in arguments]
        bwd = kernels(self.node_level.backend, "semantic_attention").semantic_attention_bwd
        d_messages, _, _, d_weight, d_bias, d_q = bwd(grads, weighed, needed, *arguments, self.groups, "relu")
        return *self.node_level.backward(seed, inputs[:3], kept, [d_messages]), d_weight, d_bias, d_q[None]

    def twin(self, seed: Tensor | None, reached: Sequence[bool], *inputs: Tensor) -> Tensors:
        (messages,) = self.node_level.twin(seed, reached, *inputs[:3])
        return semantic_attention(*self._arguments(messages, *inputs[3:]), self.groups, "relu")[:1]

    @staticmethod
    def _arguments(
        messages: Tensor, weight: Tensor, bias: Tensor, q: Tensor
    ) -> tuple[Tensor, None, None, Tensor, Tensor, Tensor]:
        return messages.to(q.dtype), None, None, weight, bias, q[0]
