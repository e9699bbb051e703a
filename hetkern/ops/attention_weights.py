"""Attention's weight on each edge, which its own kernels never hold."""

from torch import Tensor

from hetkern.graph.adjacency import Adjacency
from hetkern.ops.fused import dense_backend, run
from hetkern.ops.plain import attention_weights as plain
from hetkern.ops.scoring import Scoring


def attention_weights(
    adjacency: Adjacency,
    s_src: Tensor,
    s_dst: Tensor,
    scoring: Scoring,
    source_mask: Tensor | None,
    backend: str | None,
) -> Tensor:
    """[edges, heads]: the factor on each edge's message, for arguments that attention has checked.

    `source_mask` [num_src, heads] holds the factors of dropout by source.
    """
    name = dense_backend(backend, s_dst, suits=False, has_cpu=True)
    tensors, numbers = (s_src, s_dst, *scoring.edge_terms), scoring._replace(edge_score=None, edge_weight=None)
    return run("attention_weights", name, plain.attention_weights, tensors, adjacency, numbers, source_mask)[0]
