"""PyG's GATConv on the fused kernels."""

from typing import Any, ClassVar

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.typing import OptPairTensor, OptTensor
from torch_geometric.utils import add_self_loops, remove_self_loops
from torch_geometric.utils.loop import compute_loop_attr

from hetkern.graph.adjacency import Adjacency
from hetkern.ops.attention import attention
from hetkern.ops.fused import dense_backend
from hetkern.ops.path_scores import WIDEST_ROW, path_scores
from hetkern.ops.paths import Wiring
from hetkern.pyg.cache import Graph, adjacencies_of
from hetkern.pyg.conversion import Request
from hetkern.pyg.fused_layer import FusedLayer, as_pyg_takes, is_matrix, is_quicker_in_pyg
from hetkern.pyg.levels import NodeLevel
from hetkern.pyg.projection import projected, projected_scores
from hetkern.pyg.replay import run_replayed

# From this many destinations times channels, projecting them only for their scores costs the CPU more than Python does.
_MANY_PROJECTED = 1 << 16


class GATConv(FusedLayer, torch_geometric.nn.GATConv):
    """`torch_geometric.nn.GATConv`, with the same arguments, results and checkpoints."""

    propagate_type: ClassVar = {"x": OptPairTensor, "alpha": Tensor}
    edge_updater_type: ClassVar = {"alpha": OptPairTensor, "edge_attr": OptTensor}

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor | None],
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As PyG's. `edge_index` may also be a `hetkern.Adjacency`."""
        x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
        if is_quicker_in_pyg(x_src, [edge_index], self.heads * self.out_channels):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        if size is None and isinstance(edge_index, Adjacency):
            size = edge_index.size
        has_edge_features = edge_attr is not None and self.lin_edge is not None
        by_edge = has_edge_features or bool(return_attention_weights)
        graph = None
        if counts := self._node_counts(x_src, x_dst, edge_index, size):
            graph = self._fusable(edge_index, counts, x_src.device, by_edge)
        is_sparse = isinstance(graph, Tensor) and graph.layout != torch.strided
        if graph is None or counts is None or (by_edge and is_sparse):
            return super().forward(x, as_pyg_takes(edge_index), edge_attr, size, return_attention_weights)

        residual = None if self.res is None or x_dst is None else self.res(x_dst)
        h, wiring, s_dst = self._project(x_src, x_dst, counts)
        loops = min(counts) if self.add_self_loops else None
        flipped = self.flow != "source_to_target"
        request = Request(counts[:1], counts[1:], (1,), "edge_index", flipped, loops, ordered=by_edge)
        backend = dense_backend(None, h, suits=h.shape[1] <= WIDEST_ROW, has_cpu=True)
        if s_dst is None and not by_edge and backend != "torch":
            return self._finish(self._attend_in_one_step(graph, request, h, wiring, backend), residual)

        edge_score = None
        if by_edge:
            edge_index, edge_score = self._edge_terms(edge_index, edge_attr if has_edge_features else None, counts)
        (adjacency,) = adjacencies_of([graph], request, x_src.device, edge_index.shape[1:] if by_edge else ())
        dropout = self.dropout if self.training else 0.0
        arguments = adjacency, *self._scores(h, wiring, s_dst), self.negative_slope, dropout
        if not return_attention_weights:
            return self._finish(attention(*arguments, edge_score=edge_score).flatten(1), residual)
        out, alpha = attention(*arguments, edge_score=edge_score, return_weights=True)
        return self._finish(out.flatten(1), residual), (edge_index, alpha.to(self.att_src.dtype))

    def _node_counts(self, x_src: Any, x_dst: Any, edge_index: Any, size: Any) -> tuple[int, int] | None:
        """(sources, destinations), or None where PyG must run the call or refuse it."""
        if not self._can_fuse(x_src) or not (x_dst is None or is_matrix(x_dst)):
            return None
        if size is not None:
            agrees = size[0] == x_src.shape[0] and size[1] is not None and (x_dst is None or size[1] == x_dst.shape[0])
            return (size[0], size[1]) if agrees else None
        if x_dst is None and isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
            return x_src.shape[0], edge_index.shape[0]
        return x_src.shape[0], (x_src if x_dst is None else x_dst).shape[0]

    def _project(self, x_src: Tensor, x_dst: Tensor | None, counts: tuple[int, int]) -> tuple[Tensor, Wiring, Any]:
        """The projected tables, their wiring, and the destinations' scores if those do not follow from a table."""
        lin = self.lin
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if lin is None else (lin, lin)
        h = projected(lin_src, x_src)
        if x_dst is x_src and lin_dst is lin_src:
            return h, Wiring(counts[:1], (0,), (0,), counts[1:]), None
        sources_alone = Wiring(counts[:1], (0,), (0,), (0,))
        if x_dst is None:
            return h, sources_alone, h.new_zeros(counts[1], self.heads)
        if x_dst.is_cpu and counts[1] * h.shape[1] >= _MANY_PROJECTED:
            return h, sources_alone, projected_scores(lin_dst, x_dst, self.att_dst)
        return torch.cat([h, projected(lin_dst, x_dst)]), Wiring(counts, (0,), (1,), counts[1:]), None

    @torch.compiler.disable
    def _attend_in_one_step(self, graph: Graph, request: Request, h: Tensor, wiring: Wiring, backend: str) -> Tensor:
        (adjacency,), dropout = adjacencies_of([graph], request, h.device), self.dropout if self.training else 0.0
        step = NodeLevel(adjacency.layout, wiring, self.negative_slope, dropout, backend)
        return run_replayed(step, self, adjacency, (h, self.att_src, self.att_dst), seeded=dropout != 0)[0]

    def _scores(self, h: Tensor, wiring: Wiring, s_dst: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The sources' messages, and both sides' scores."""
        h = h.unflatten(1, (self.heads, self.out_channels))
        if s_dst is None:
            return path_scores(h, self.att_src, self.att_dst, wiring)
        return *path_scores(h, self.att_src, self.att_dst.detach(), wiring)[:2], s_dst

    def _edge_terms(
        self, graph: Any, edge_attr: Tensor | None, counts: tuple[int, int]
    ) -> tuple[Tensor, Tensor | None]:
        """The edges as the adjacency orders them, loops included, and their features' [edges, heads] scores."""
        edge_index = as_pyg_takes(graph)
        is_empty = edge_index.shape[1] == 0 and not (self.add_self_loops and min(counts))
        if self.add_self_loops:
            edge_index, edge_attr = remove_self_loops(edge_index, edge_attr)
            if edge_attr is not None:  # a "mean" fill needs room for every destination, not only those with a loop
                fill = compute_loop_attr(edge_index, edge_attr, counts[1], False, self.fill_value)
                edge_attr = torch.cat([edge_attr, fill[: min(counts)]])
            edge_index, _ = add_self_loops(edge_index, num_nodes=min(counts))
        if edge_attr is None or is_empty:
            return edge_index, None
        edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
        return edge_index, projected_scores(self.lin_edge, edge_attr, self.att_edge)

    def _finish(self, out: Tensor, residual: Tensor | None) -> Tensor:
        out = out.to(self.att_src.dtype)
        out = out if self.concat else out.unflatten(1, (self.heads, self.out_channels)).mean(1)
        out = out if residual is None else out + residual
        if self.bias is not None:
            return out + self.bias
        # The backward pass reads attention's own output, which the caller must be free to edit in place.
        return out.clone() if self.concat and residual is None and out.requires_grad else out
