"""HAN's attention over meta-paths."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hetkern.nn.han_options import HANOptions
from hetkern.ops.checks import is_bare_linear
from hetkern.ops.paths import Group
from hetkern.ops.plain.semantic_attention import Scorer, activated, combine, mean_weights, node_scores
from hetkern.ops.semantic_attention import semantic_attention
from hetkern.ops.stacked import stacked, unstacked


class SemanticAttention(nn.Module):
    """Turns each node's messages, one for each meta-path that ends in its type, into its embedding.

        z[p] = activation(message[p] + bias[p])
        score[p] = query . tanh(hidden(z[p]))
        out = sum over p of softmax(mean score of the type's nodes)[p] * z[p]

    Args:
        paths: for each node type, the number of meta-paths that end in it.
        options: the model's settings.
    """

    stored: Tensor

    def __init__(self, paths: Mapping[str, int], options: HANOptions) -> None:
        super().__init__()
        self.mode, self.activation = options.semantic_attention, options.activation
        self.spans: dict[str, slice] = {}
        total, width = 0, options.heads * options.width
        for kind, count in paths.items():
            self.spans[kind], total = slice(total, total + count), total + count
        self.bias = nn.Parameter(torch.empty(total, width)) if options.bias else None
        if self.mode != "uniform":
            self.hidden = nn.Linear(width, options.semantic_width)
            self.query = nn.Parameter(torch.empty(options.semantic_width))
        self.register_buffer("stored", torch.empty(total))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        if self.mode != "uniform":
            self.hidden.reset_parameters()
            nn.init.uniform_(self.query, -(bound := 1 / math.sqrt(len(self.query))), bound)
        self.forget()

    def forward(
        self, messages: Tensor, nodes: Mapping[str, int], backend: str | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Each type's embeddings and the weights of all paths, from messages [rows, width], path after path.

        Where each node has weights of its own, their mean is returned.
        """
        if self.training and self.has_stored and torch.is_grad_enabled():
            self.forget()
        groups = [Group(span.stop - span.start, nodes[kind]) for kind, span in self.spans.items()]
        fixed = self.mode == "uniform" or (self.has_stored and not self.training)
        if self.mode == "node" or not (fixed or is_bare_linear(self.hidden)):
            parts = messages.split([group.paths * group.nodes for group in groups])
            out, means = {}, []
            for kind, group, part in zip(self.spans, groups, parts, strict=True):
                z = self._activated(kind, part.unflatten(0, group))
                weights = self._weights_of(self._scores_of(z))
                out[kind] = combine(z, weights).to(messages.dtype)
                means.append(weights.sum(1) / max(group.nodes, 1) if self.mode == "node" else weights)
            return out, stacked(means)
        scorer = self.stored if fixed else self._scorer()
        embeddings, weights = semantic_attention(messages, groups, scorer, self.bias, self.activation, backend)
        return dict(zip(self.spans, unstacked(embeddings, [group.nodes for group in groups]), strict=True)), weights

    def scores(self, kind: str, messages: Tensor) -> Tensor:
        """[paths, nodes], from the messages [paths, nodes, width] of some nodes of one type."""
        if self.mode == "uniform":
            return messages.new_zeros(messages.shape[:2])
        return self._scores_of(self._activated(kind, messages))

    def weights(self, kind: str, messages: Tensor) -> Tensor:
        """What `forward` would weigh these messages by: [paths], or [paths, nodes] where each node has its own."""
        if self.has_stored and not self.training:
            return self.stored[self.spans[kind]].clone()
        return self._weights_of(self.scores(kind, messages))

    def combine(self, kind: str, messages: Tensor, weights: Tensor) -> Tensor:
        """[nodes, width], from messages [paths, nodes, width] and weights [paths] or [paths, nodes]."""
        return combine(self._activated(kind, messages), weights).to(messages.dtype)

    def store(self, weights: Mapping[str, Tensor]) -> None:
        """Fixes each type's [paths] weights until the next training step, so that no node depends on its batch.

        They are saved in the state dict. This does nothing where the weights are not a mean over nodes.
        """
        if self.mode == "mean":
            self.stored.copy_(torch.cat([weights[kind].detach() for kind in self.spans]))
            self._note(True)

    def forget(self) -> None:
        """Goes back to weights from the nodes at hand."""
        for span in self.spans.values():
            self.stored[span] = 1 / (span.stop - span.start) if self.mode == "uniform" else -1.0
        self._note(False)

    @property
    def has_stored(self) -> bool:
        """Whether weights are stored. Kept on the host, and read anew after other code has written to them."""
        if self._has_stored and not torch.compiler.is_compiling() and self._noted_at != self._writes():
            self._read_stored()
        return self._has_stored

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._read_stored()

    def _read_stored(self) -> None:
        """Weights that were averaged with the -1 of a model that has none no longer sum to 1."""
        weights = self.stored.tolist()
        self._note(self.mode == "mean" and all(abs(sum(weights[span]) - 1) < 0.01 for span in self.spans.values()))

    def _note(self, has_stored: bool) -> None:
        self._has_stored, self._noted_at = has_stored, self._writes() if has_stored else None

    def _writes(self) -> int:
        return 0 if self.stored.is_inference() else self.stored._version

    def _activated(self, kind: str, messages: Tensor) -> Tensor:
        return activated(messages, None if self.bias is None else self.bias[self.spans[kind]], self.activation)

    def _scores_of(self, z: Tensor) -> Tensor:
        if is_bare_linear(self.hidden):
            return node_scores(z, self._scorer())
        return (self.hidden(z.to(self.query.dtype)).tanh() @ self.query).to(z.dtype)

    def _weights_of(self, scores: Tensor) -> Tensor:
        return scores.softmax(0) if self.mode == "node" else mean_weights(scores)

    def _scorer(self) -> Scorer:
        return Scorer(self.hidden.weight, self.hidden.bias, self.query)
