"""One layer of HAN."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.sparse_features import Features
from hetkern.nn.han_options import HANOptions
from hetkern.nn.han_projection import Projection
from hetkern.nn.han_semantic import SemanticAttention
from hetkern.ops.attention import attention
from hetkern.ops.path_attention import path_attention
from hetkern.ops.path_scores import path_scores
from hetkern.ops.paths import Wiring
from hetkern.ops.stacked import stacked


class Projected(NamedTuple):
    """Some nodes of one type, as one meta-path sees them."""

    h: Tensor  # [nodes, heads, width]
    s_src: Tensor  # [nodes, heads]: their scores as sources
    s_dst: Tensor  # [nodes, heads]: their scores as destinations


class HANLayer(nn.Module):
    """Projects each node type, attends along each meta-path, and weighs the paths that end in each type.

    `forward` does all of it in a few launches. `project`, `attend` and the methods of `semantic` are the same
    steps one at a time, for work in chunks or across processes.

    Args:
        features: the input width of each node type.
        paths: each meta-path's name, and its (source type, destination type).
        options: the settings; `layers` and `self_loops` play no part here.
        backend: one of `hetkern.backends()`; by default the fastest.

    Attributes:
        paths: as given, but with those that end in one type side by side. Parameters follow this order.
        into: for each destination type, the names of the paths that end in it.
        touching: for each type, in the order of `projections`, the names of the paths that start or end in it.
    """

    def __init__(
        self,
        features: Mapping[str, int],
        paths: Mapping[str, Sequence[str]],
        options: HANOptions | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.options = options = options or HANOptions()
        self.backend = backend
        if not paths:
            raise ValueError("HAN needs at least one meta-path, got none")
        self.into: dict[str, list[str]] = {}
        for name, (_, destination) in paths.items():
            self.into.setdefault(destination, []).append(name)
        self.paths = {name: (paths[name][0], kind) for kind, names in self.into.items() for name in names}
        self.touching: dict[str, list[str]] = {}
        for name, ends in self.paths.items():
            for kind in dict.fromkeys(ends):
                if kind not in features:
                    raise ValueError(f"meta-path {name!r} needs type {kind!r}, but the types are {list(features)}")
                self.touching.setdefault(kind, []).append(name)
        self.features = {kind: features[kind] for kind in self.touching}

        dropout = options.dropout if options.input_dropout is None else options.input_dropout
        settings = options.shared_projection, options.projection_bias, dropout
        self.projections = nn.ModuleList(
            Projection(features[kind], options.heads * options.width, len(names), *settings)
            for kind, names in self.touching.items()
        )
        shape = len(paths), options.heads, options.width
        if options.node_attention == "learned":
            self.att_src, self.att_dst = nn.Parameter(torch.empty(shape)), nn.Parameter(torch.empty(shape))
        else:
            self.register_buffer("att_src", torch.empty(shape))
            self.register_buffer("att_dst", torch.empty(shape))
        self.semantic = SemanticAttention({kind: len(names) for kind, names in self.into.items()}, options)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the attention vectors anew. The projections and `semantic` have this method too."""
        for att in self.parameters(recurse=False):
            nn.init.normal_(att, std=2 / math.sqrt((self.options.heads + 1) * self.options.width))
        for fixed in self.buffers(recurse=False):  # equal scores give uniform attention
            fixed.zero_()

    def forward(
        self, x: Mapping[str, Features], adjacencies: Mapping[str, Adjacency]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The embeddings [destinations, heads * width] of each type in `into`, and the weight of each path.

        Args:
            x: each type's [nodes, features]. A type's destinations are its first rows.
            adjacencies: by the name of the path.
        """
        graphs, num_dst = self._checked(x, adjacencies)
        tables, table_of = [], {}
        sizes: list[int] = []
        for (kind, names), projection in zip(self.touching.items(), self.projections, strict=True):
            h = projection(x[kind], self.backend)
            copies, nodes, _ = h.shape
            table_of[kind] = {name: len(sizes) + nth % copies for nth, name in enumerate(names)}
            tables.append(h.view(copies * nodes, self.options.heads, self.options.width))
            sizes += [nodes] * copies
        ends = [(table_of[src][name], table_of[dst][name], num_dst[dst]) for name, (src, dst) in self.paths.items()]
        wiring = Wiring(tuple(sizes), *zip(*ends, strict=True))
        projected = path_scores(stacked(tables), self.att_src, self.att_dst, wiring, self.backend)
        messages = path_attention(graphs, *projected, **self._attention_options())
        return self.semantic(messages.flatten(1), num_dst, self.backend)

    def project(self, kind: str, x: Features) -> dict[str, Projected]:
        """Any nodes of one type, as each path that starts or ends in the type sees them."""
        names, order = self.touching[kind], {name: nth for nth, name in enumerate(self.paths)}
        h = self.projections[list(self.touching).index(kind)](x, self.backend).unflatten(2, self.att_src.shape[1:])
        wiring = Wiring((h.shape[1],), (0,), (0,), (h.shape[1],))
        projected = {}
        for nth, name in enumerate(names):
            att = self.att_src[order[name]][None], self.att_dst[order[name]][None]
            projected[name] = Projected(*path_scores(h[nth % len(h)], *att, wiring, self.backend))
        return projected

    def attend(self, adjacency: Adjacency, h: Tensor, s_src: Tensor, s_dst: Tensor) -> Tensor:
        """One path's messages, [destinations, heads * width]. Stack a type's in the order of `into`."""
        return attention(adjacency, h, s_src, s_dst, **self._attention_options()).flatten(1)

    def extra_repr(self) -> str:
        return f"paths={list(self.paths)}, heads={self.options.heads}, width={self.options.width}"

    def _attention_options(self) -> dict[str, Any]:
        return {
            "negative_slope": self.options.negative_slope,
            "dropout": self.options.dropout if self.training else 0.0,
            "dropout_by": self.options.dropout_by,
            "backend": self.backend,
        }

    def _checked(
        self, x: Mapping[str, Features], adjacencies: Mapping[str, Adjacency]
    ) -> tuple[list[Adjacency], dict[str, int]]:
        """The adjacencies in the order of `paths`, and each type's number of destinations."""
        for kind, width in self.features.items():
            if kind not in x:
                raise ValueError(f"x has no features for type {kind!r}; it has {list(x)}")
            if x[kind].shape[1:] != (width,):
                raise ValueError(f"x[{kind!r}] must have shape [nodes, {width}], got {list(x[kind].shape)}")
        graphs: list[Adjacency] = []
        num_dst: dict[str, int] = {}
        for name, (source, destination) in self.paths.items():
            if name not in adjacencies:
                raise ValueError(f"there is no adjacency for meta-path {name!r}; there are {list(adjacencies)}")
            if not isinstance(graph := adjacencies[name], Adjacency):
                raise TypeError(f"meta-path {name!r} needs a hetkern.Adjacency, got {type(graph).__name__}")
            size = x[source].shape[0], num_dst.setdefault(destination, min(graph.num_dst, x[destination].shape[0]))
            if graph.size != size:
                raise ValueError(
                    f"meta-path {name!r} must have {size[0]} sources of type {source!r} and {size[1]} "
                    f"destinations of type {destination!r}, got an adjacency of size {graph.size}"
                )
            graphs.append(graph)
        return graphs, num_dst
