"""Input dropout and projection in plain torch."""

import torch
from torch import Tensor

from hetkern.graph.layout import Edges
from hetkern.graph.sparse_features import SparseFeatures
from hetkern.ops.plain.attention import kept
from hetkern.ops.scoring import Scoring


def project(x: Tensor, weight: Tensor, bias: Tensor | None, dropout: Scoring, dtype: torch.dtype) -> tuple[Tensor]:
    """[copies, nodes, width] from dense features."""
    x, weight, copies = x.to(dtype), weight.to(dtype), weight.shape[0]
    inputs = x.expand(copies, -1, -1)
    if dropout.seed is not None:
        nodes, features = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape)
        inputs, weight = x * _masks(nodes[:, None], features, copies, dropout), weight * dropout.scale
    if copies == 1:  # a batch of one would hide the tall, thin weight gradient from the kernels made for it
        own_bias = None if bias is None else bias.to(dtype).squeeze(0)
        return (torch.nn.functional.linear(inputs.squeeze(0), weight.squeeze(0).T, own_bias)[None],)
    return (inputs @ weight if bias is None else torch.baddbmm(bias.to(dtype)[:, None], inputs, weight),)


def sum_bags(x: SparseFeatures, table: Tensor, bias: Tensor | None, dropout: Scoring, by_node: bool) -> Tensor:
    """[copies, bags, width]: each node's or feature's weighted sum of the rows of `table` [copies, rows, width]."""
    bags = x.by_node if by_node else x.by_feature
    values = bags.values.to(table.dtype).expand(len(table), -1)
    if dropout.seed is not None:
        nodes, features = (bags.bag, bags.indices) if by_node else (bags.indices, bags.bag)
        values = values * dropout.scale * _masks(nodes, features, len(table), dropout)
    sums = [
        torch.nn.functional.embedding_bag(
            bags.indices, rows, bags.indptr, mode="sum", per_sample_weights=own, include_last_offset=True
        )
        for rows, own in zip(table, values, strict=True)
    ]
    out = sums[0][None] if len(sums) == 1 else torch.stack(sums)
    return out if bias is None else out + bias[:, None]


def _masks(nodes: Tensor, features: Tensor, copies: int, dropout: Scoring) -> Tensor:
    """bool [copies, ...]: attention's mask, with features for sources and copies for heads."""
    assert dropout.seed is not None
    nodes, features = torch.broadcast_tensors(nodes, features)
    entries = Edges(features.flatten(), nodes.flatten(), None, slice(None))
    return kept(entries, copies, dropout.seed, dropout.threshold).T.reshape(copies, *nodes.shape)
