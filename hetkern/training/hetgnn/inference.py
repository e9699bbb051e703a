"""Exact HetGNN embeddings, a chunk of nodes at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hetkern.graph.indexing import whole_number
from hetkern.nn.hetgnn import ByType, Content, HetGNN
from hetkern.sampling import HetGNNLoader, NeighbourTable
from hetkern.sampling.checks import Ids, typed_ids
from hetkern.sampling.features import Fetcher

_CPU_CHUNK, _GPU_CHUNK = 1 << 13, 1 << 16


@torch.no_grad()
def embed_nodes(
    model: HetGNN,
    content: Content,
    table: NeighbourTable,
    nodes: Mapping[str, Ids] | None = None,
    chunk: int | None = None,
) -> tuple[ByType, ByType]:
    """The embeddings and type weights that `model` in evaluation mode gives these nodes; by default all.

    One pass encodes the content of each node that is needed, and a second aggregates. The model's device holds
    only a `chunk` of nodes at a time: the encodings and results stay where the content is.
    """
    walker, device = table.walker, model.attention.u.device
    chunk = whole_number("chunk", chunk or (_CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK), 1)
    if nodes is None:
        centres = needed = {kind: torch.arange(n, device=walker.device) for kind, n in walker.num_nodes.items()}
    else:
        centres = typed_ids("nodes", nodes, walker.num_nodes, walker.device)
        needed = table.block_checked(centres, static=False).nodes
    training = model.training
    try:
        encoded = {kind: [_encoded(model.eval(), kind, content[kind], ids, chunk)] for kind, ids in needed.items()}
    finally:
        model.train(training)
    embeddings, weights = {}, {}
    for kind, ids in centres.items():
        embeddings[kind] = encoded[kind][0].new_empty(len(ids), model.dim)
        weights[kind] = encoded[kind][0].new_empty(len(ids), 1 + len(model.types))
        for nth, batch in enumerate(HetGNNLoader(table, encoded, {kind: ids}, chunk, shuffle=False, device=device)):
            f1 = {other: items[0] for other, items in batch.content.items()}
            results = model.aggregate(f1, batch.neighbours, batch.centres, return_weights=True, check=False)
            for whole, part in zip((embeddings, weights), results, strict=True):
                whole[kind][nth * chunk : (nth + 1) * chunk] = part[kind]
    return embeddings, weights


def _encoded(model: HetGNN, kind: str, items: Sequence[Tensor], ids: Tensor, chunk: int) -> Tensor:
    """[nodes, dim], of which only the rows `ids` are written."""
    encoded = torch.empty(items[0].shape[0], model.dim, device=items[0].device)
    fetcher, encoder = Fetcher(model.attention.u.device), model.encoders[model.types.index(kind)]
    for rows in ids.to(encoded.device).split(chunk):
        encoded[rows] = encoder([fetcher.start(item, rows)() for item in items]).to(encoded)
    return encoded
