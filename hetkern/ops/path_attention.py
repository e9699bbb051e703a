"""Attention over several graphs in a few launches."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.ops.attention import attention
from hetkern.ops.plain.path_scores import stacked


def path_attention(adjacencies: Sequence[Adjacency], h: Tensor, s_src: Tensor, s_dst: Tensor, **options: Any) -> Tensor:
    """`hetkern.attention` on each adjacency, with arguments and results stacked path after path."""
    sources, destinations = [a.num_src for a in adjacencies], [a.num_dst for a in adjacencies]
    parts = zip(adjacencies, h.split(sources), s_src.split(sources), s_dst.split(destinations), strict=True)
    return stacked([attention(*part, **options) for part in parts])
