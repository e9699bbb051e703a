"""HetGNN (Zhang et al., Heterogeneous Graph Neural Network, KDD 2019)."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, cast, overload

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from hetkern.graph.indexing import check_ids
from hetkern.graph.repeated_rows import take_rows
from hetkern.nn.hetgnn_attention import TypeAttention
from hetkern.nn.hetgnn_content import ContentEncoder, pooling_lstm
from hetkern.ops.bilstm_mean import bilstm_mean
from hetkern.ops.checks import INTEGERS, check_tensor

Content = Mapping[str, Sequence[Tensor]]
Neighbours = Mapping[str, Mapping[str, Tensor]]
ByType = dict[str, Tensor]


class HetGNN(nn.Module):
    """Embeds nodes from their own content and that of their sampled neighbours, grouped by type.

        f1(v)   = mean of the Bi-LSTM of v's type over v's content items
        f2_t(v) = mean of the Bi-LSTM of type t over f1(u), for v's neighbours u of type t
        E_v     = attention over f1(v) and each f2_t(v)

    A type of which v has no neighbour gets no weight, so a node with no neighbours gets f1(v). The module holds
    nothing for single nodes and no loss: it embeds any node that has content.

    Args:
        widths: for each node type, the widths of its content items.
        dim: the width of the embeddings; even.
        dropout: on the content items, after their projection.
        backend: of the fused ops; by default the fastest for the device.

    Attributes:
        types: the node types in sorted order. Parameters and type weights follow it.
    """

    def __init__(
        self, widths: Mapping[str, Sequence[int]], dim: int = 128, dropout: float = 0.0, backend: str | None = None
    ) -> None:
        super().__init__()
        if not widths:
            raise ValueError("widths must name at least one node type")
        self.types, self.dim, self.backend = tuple(sorted(widths)), dim, backend
        self.widths = {kind: tuple(widths[kind]) for kind in self.types}
        self.encoders = nn.ModuleList(ContentEncoder(widths[kind], dim, dropout, backend) for kind in self.types)
        self.aggregators = nn.ModuleList(pooling_lstm(dim) for _ in self.types)
        self.attention = TypeAttention(len(self.types), dim, backend)

    @overload
    def forward(
        self,
        content: Content,
        neighbours: Neighbours,
        centres: Mapping[str, Tensor] | None = ...,
        *,
        return_weights: Literal[False] = ...,
        check: bool = ...,
    ) -> ByType: ...

    @overload
    def forward(self, *args: Any, return_weights: Literal[True], check: bool = ...) -> tuple[ByType, ByType]: ...

    def forward(  # type: ignore[misc]
        self,
        content: Content,
        neighbours: Neighbours,
        centres: Mapping[str, Tensor] | None = None,
        *,
        return_weights: bool = False,
        check: bool = True,
    ) -> ByType | tuple[ByType, ByType]:
        """The embeddings [centres, dim] of each centre type, in the order of `neighbours`.

        Args:
            content: for each type, its items [nodes, width]. Each row is encoded once, however often it is used.
            neighbours: `neighbours[c][t]` is [centres of type c, k]: rows of `content[t]`, padded with trailing -1.
                A type may be left out at either level, and from `content` if nothing refers to it.
            centres: for each centre type, the rows of its content to embed; by default all of them.
            return_weights: also return the type weights, [centres, 1 + types]: own content, then each of `types`.
            check: whether to look at the indices, which waits for a GPU. Turn it off for a loader's batches.
        """
        return self.aggregate(self.encode(content), neighbours, centres, return_weights=return_weights, check=check)

    def encode(self, content: Content) -> ByType:
        """f1 of every type, [nodes, dim]: the first half of `forward`."""
        self._check_types("content", content)
        encoded = {}
        for (kind, widths), encoder in zip(self.widths.items(), self.encoders, strict=True):
            # An absent type still runs, on no rows: DistributedDataParallel waits for every parameter's gradient.
            items = content[kind] if kind in content else [self.attention.u.new_zeros(0, w) for w in widths]
            _check_items(kind, items, widths)
            encoded[kind] = encoder(items)
        return encoded

    def aggregate(
        self,
        encoded: Mapping[str, Tensor],
        neighbours: Neighbours,
        centres: Mapping[str, Tensor] | None = None,
        *,
        return_weights: bool = False,
        check: bool = True,
    ) -> Any:
        """The second half of `forward`, from what `encode` returned."""
        self._check_types("neighbours", neighbours)
        if not neighbours or (centres is not None and set(centres) != set(neighbours)):
            given = list(neighbours), centres and list(centres)
            raise ValueError(
                "neighbours and centres must name the same types, at least one, got {} and {}".format(*given)
            )
        own = {
            kind: _rows(kind, encoded[kind], None if centres is None else centres[kind], check) for kind in neighbours
        }
        counts = {kind: f1.shape[0] for kind, f1 in own.items()}
        candidates = [torch.cat(list(own.values()))]
        missing = [candidates[0].new_zeros(candidates[0].shape[0], dtype=torch.bool)]
        for kind in neighbours:
            self._check_types(f"neighbours[{kind!r}]", neighbours[kind])
        for kind, lstm in zip(self.types, self.aggregators, strict=True):
            table = _joined(neighbours, kind, counts, candidates[0].device)
            candidates.append(bilstm_mean(cast(nn.LSTM, lstm), encoded[kind], table, self.backend, check=check))
            missing.append(table[:, 0] < 0)
        numbers = [torch.full((n,), self.types.index(kind), device=missing[0].device) for kind, n in counts.items()]
        results = self.attention(torch.stack(candidates), torch.stack(missing), torch.cat(numbers), return_weights)
        # Copies, which the caller may edit in place: the backward pass reads attention's own result.
        parts = [[own.clone() for own in x.split(list(counts.values()))] for x in results if x is not None]
        by_type = [dict(zip(counts, own, strict=True)) for own in parts]
        return tuple(by_type) if return_weights else by_type[0]

    def extra_repr(self) -> str:
        return f"types={self.types}, dim={self.dim}"

    def _check_types(self, name: str, kinds: Iterable[str]) -> None:
        if unknown := [kind for kind in kinds if kind not in self.types]:
            raise ValueError(f"{name} has the node type {unknown[0]!r}, but the model's are {list(self.types)}")


def _check_items(kind: str, items: Sequence[Tensor], widths: Sequence[int]) -> None:
    if isinstance(items, Tensor) or not all(isinstance(item, Tensor) for item in items):
        raise TypeError(f"content[{kind!r}] must be a list of tensors, one for each content item")
    shapes = [list(item.shape) for item in items]
    if [shape[1:] for shape in shapes] != [[width] for width in widths] or any(s[0] != shapes[0][0] for s in shapes):
        raise ValueError(f"content[{kind!r}] must be items [nodes, width] of widths {list(widths)}, got {shapes}")


def _rows(kind: str, encoded: Tensor, rows: Tensor | None, check: bool) -> Tensor:
    if rows is None:
        return encoded
    check_tensor(f"centres[{kind!r}]", rows, ("centres",), encoded.device, INTEGERS)
    if check and not torch.compiler.is_compiling():
        check_ids(rows[None], {f"a row in centres[{kind!r}]": len(encoded)})
    return take_rows(encoded, rows)


def _joined(neighbours: Neighbours, kind: str, counts: Mapping[str, int], device: torch.device) -> Tensor:
    """One table of the neighbours of this type, with the rows of every centre type."""
    tables = []
    for centre, count in counts.items():
        table = neighbours[centre].get(kind)
        if table is None:
            table = torch.empty(count, 0, dtype=torch.int32, device=device)
        check_tensor(f"neighbours[{centre!r}][{kind!r}]", table, (count, "k"), device, INTEGERS)
        tables.append(table)
    slots = max(1, *(table.shape[1] for table in tables))
    return torch.cat([t if t.shape[1] == slots else pad(t, (0, slots - t.shape[1]), value=-1) for t in tables])
