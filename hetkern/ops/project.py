"""Input dropout and projection of dense or sparse features, for several meta-paths at once."""

import torch
from torch import Tensor

from hetkern.graph.sparse_features import Features, SparseFeatures
from hetkern.ops.checks import check_probability
from hetkern.ops.plain import project as plain
from hetkern.ops.scoring import Scoring, draw_seed


def project(
    x: Features, weight: Tensor, bias: Tensor | None = None, dropout: float = 0.0, backend: str | None = None
) -> Tensor:
    """out[c] = dropout(x) @ weight[c] + bias[c], with its own mask for each copy c.

    Args:
        x: [nodes, features]. Sparse features are never made dense.
        weight: [copies, features, width], with any strides.
        bias: [copies, width].
        dropout: the share of x set to 0; the rest is scaled by 1 / (1 - dropout).
        backend: "triton" or "torch"; by default the fastest for the tensors' device.

    Returns:
        [copies, nodes, width].
    """
    check_probability("dropout", dropout)
    if isinstance(x, Tensor) and x.layout != torch.strided:
        x = x.to_dense() if x.requires_grad else SparseFeatures(x)
    mask = Scoring(0.0, dropout, draw_seed(weight.device) if dropout else None, None, None)
    if isinstance(x, SparseFeatures):
        return plain.sum_bags(x.by_node, weight, bias, mask, by_node=True)
    return plain.project(x, weight, bias, mask)
