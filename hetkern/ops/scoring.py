"""What passes between the attention op and its backends.

Every backend's `attention` module offers

    attention_fwd(layout, h, s_src, s_dst, scoring, train) -> (out, Sums or None)
    attention_bwd(layout, grad, h, s_src, s_dst, scoring, sums) -> Gradients

on contiguous tensors with no empty dimension. `out`, `grad` and the gradient of `h` have `h`'s dtype. Everything
else is float32, or float64 where `h` is. A layout with per-edge terms has no bicliques.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hetkern.graph.layout import Layout

SEED_WORDS = 5


class Scoring(NamedTuple):
    """How an edge's weight follows from its scores."""

    slope: float
    dropout: float
    seed: Tensor | None  # int32 [SEED_WORDS] on the graph's device; None without dropout
    edge_score: Tensor | None  # [edges, heads] in the caller's order, added before the LeakyReLU
    edge_weight: Tensor | None  # [edges, heads] in the caller's order, a factor after the softmax

    @property
    def threshold(self) -> int:
        """An edge is kept where its hash, as a signed 32-bit number, is at least this."""
        return min(round(self.dropout * 2**32) - 2**31, 2**31 - 1)

    @property
    def scale(self) -> float:
        """The factor on the edges that are kept."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def numbers(self) -> tuple[float, float, int]:
        """What every kernel takes: the slope, the scale and the threshold."""
        return float(self.slope), self.scale, self.threshold

    @property
    def edge_terms(self) -> tuple[Tensor | None, Tensor | None]:
        return self.edge_score, self.edge_weight

    @property
    def has_edge_terms(self) -> bool:
        return self.edge_score is not None or self.edge_weight is not None

    @property
    def can_scan(self) -> bool:
        """Whether a weight is a bounded product of a source's and a destination's factor on each side of 0."""
        return self.seed is None and 0 <= self.slope <= 1

    def empty_edge_gradients(self) -> tuple[Tensor | None, ...]:
        return tuple(term if term is None else torch.empty_like(term) for term in self.edge_terms)

    def per_place(self, layout: Layout, backward: bool) -> tuple[Tensor | None, Tensor | None]:
        """The salts and edge ids that a pass reads beside `indices`, each None if it needs none."""
        salts = None if self.seed is None else layout.salts
        return salts and salts[backward], layout.edge_ids[backward] if self.has_edge_terms else None


class Sums(NamedTuple):
    """What the forward pass keeps for the backward pass: nothing for each edge.

    Split a row's edges by the sign of x = s_src + s_dst + edge_score. With out = out+ + out- and the softmax
    weights before dropout summing to mass+ + mass-, d out / d s_dst = (1 - slope) * lean.
    """

    exact: Tensor  # [num_dst, heads, width]: out before rounding to half precision
    lean: Tensor  # [num_dst, heads, width]: out+ * mass- - out- * mass+
    stats: Tensor  # [num_dst, 2, heads]: the top score (at least finfo.min), and 1 / sum(exp(score - top)) or 0


class Gradients(NamedTuple):
    h: Tensor
    s_src: Tensor
    s_dst: Tensor
    edge_score: Tensor | None
    edge_weight: Tensor | None


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator and on the device, so that each replay of a CUDA graph draws a new one."""
    return torch.randint(-(2**31), 2**31 - 1, (SEED_WORDS,), dtype=torch.int32, device=device)
