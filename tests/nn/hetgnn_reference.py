"""HetGNN from the paper's formulas, on `nn.LSTM` and nothing of hetkern's. It takes `hetkern.nn.HetGNN`'s weights."""

import copy

import torch
from torch import nn
from torch.nn.functional import leaky_relu, logsigmoid
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class PlainHetGNN(nn.Module):
    """Encodes each node once. Without `ragged`, every row of neighbours must be full."""

    def __init__(self, model, ragged=True):
        super().__init__()
        model = copy.deepcopy(model)
        self.types, self.ragged = model.types, ragged
        self.encoders, self.aggregators, self.attention = model.encoders, model.aggregators, model.attention
        for module in self.modules():
            if isinstance(module, nn.LSTM):
                module.flatten_parameters()

    def forward(self, content, neighbours, centres):
        """The embeddings and the type weights of each centre type."""
        f1 = {}
        for kind, encoder in zip(self.types, self.encoders, strict=True):
            items = [project(item) for project, item in zip(encoder.projections, content[kind], strict=True)]
            f1[kind] = encoder.lstm(torch.stack(items, 1))[0].mean(1)
        own = torch.cat([f1[kind][centres[kind]] for kind in neighbours])
        candidates, present = [own], [torch.ones_like(own[:, 0], dtype=torch.bool)]
        for kind, lstm in zip(self.types, self.aggregators, strict=True):
            table = torch.cat([tables[kind] for tables in neighbours.values()])
            candidates.append(self.pool(lstm, f1[kind][table], (table >= 0).sum(1)))
            present.append(table[:, 0] >= 0)
        candidates, present = torch.stack(candidates, 1), torch.stack(present, 1)
        counts = [len(centres[kind]) for kind in neighbours]
        embeddings, weights = {}, {}
        for kind, c, there in zip(neighbours, candidates.split(counts), present.split(counts), strict=True):
            scores = torch.cat([c[:, :1].expand_as(c), c], 2) @ self.attention.u[self.types.index(kind)]
            weights[kind] = leaky_relu(scores, 0.01).masked_fill(~there, -torch.inf).softmax(1)
            embeddings[kind] = (weights[kind][..., None] * c).sum(1)
        return embeddings, weights

    def pool(self, lstm, rows, lengths):
        if not self.ragged:
            return lstm(rows)[0].mean(1)
        packed = pack_padded_sequence(rows, lengths.clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(lstm(packed)[0], batch_first=True)[0].sum(1) / lengths.clamp(min=1)[:, None]


def plain_skipgram_loss(embeddings, triples):
    centre, context, negative = embeddings[triples]
    return -(logsigmoid((centre * context).sum(1)) + logsigmoid(-(centre * negative).sum(1))).mean()
