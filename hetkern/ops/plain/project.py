"""Input dropout and projection in plain torch."""

import torch
from torch import Tensor

from hetkern.graph.layout import Edges
from hetkern.graph.sparse_features import Bags
from hetkern.ops.plain.attention import kept
from hetkern.ops.scoring import Scoring


def project(x: Tensor, weight: Tensor, bias: Tensor | None, dropout: Scoring) -> Tensor:
    """[copies, nodes, width] from dense features."""
    if dropout.seed is None:
        out = x @ weight[0][None] if len(weight) == 1 else torch.stack([x @ own for own in weight])
    else:
        nodes, features = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape)
        masks = _masks(nodes[:, None], features, len(weight), dropout)
        out = torch.stack([(x * mask) @ (own * dropout.scale) for mask, own in zip(masks, weight, strict=True)])
    return out if bias is None else out + bias[:, None].to(out.dtype)


def sum_bags(bags: Bags, table: Tensor, bias: Tensor | None, dropout: Scoring, by_node: bool) -> Tensor:
    """[copies, bags, width]: each bag's weighted sum of rows of `table` [copies, rows, width]."""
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
    return torch.stack(sums) if bias is None else torch.stack(sums).add_(bias[:, None])


def _masks(nodes: Tensor, features: Tensor, copies: int, dropout: Scoring) -> Tensor:
    """bool [copies, ...]: attention's mask, with features for sources and copies for heads."""
    assert dropout.seed is not None
    nodes, features = torch.broadcast_tensors(nodes, features)
    entries = Edges(features.flatten(), nodes.flatten(), None, slice(None))
    return kept(entries, copies, dropout.seed, dropout.threshold).T.reshape(copies, *nodes.shape)
