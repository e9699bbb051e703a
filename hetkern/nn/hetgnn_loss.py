"""The loss that trains HetGNN without labels."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import softplus

from hetkern.graph.indexing import check_ids
from hetkern.graph.repeated_rows import take_rows
from hetkern.ops.checks import check_tensor


def skipgram_loss(embeddings: Tensor | Mapping[str, Tensor], triples: Tensor) -> Tensor:
    """The mean over triples (v, c, n) of -log sigmoid(E_v . E_c) - log sigmoid(-E_v . E_n).

    Args:
        embeddings: [nodes, dim], or such a tensor for each type, which are joined in order.
        triples: [3, n] rows of the embeddings: centres, contexts and negatives.
    """
    if not isinstance(embeddings, Tensor):
        embeddings = torch.cat(list(embeddings.values()))
    check_tensor("triples", triples, (3, "n"), embeddings.device, (torch.int32, torch.int64))
    if triples.is_cpu and not torch.compiler.is_compiling():  # a GPU would have to wait
        check_ids(triples.reshape(1, -1), {"a row in triples": len(embeddings)})
    centre, context, negative = take_rows(embeddings, triples)
    terms = softplus(-(centre * context).sum(1)) + softplus((centre * negative).sum(1))
    return terms.sum() / max(triples.shape[1], 1)
