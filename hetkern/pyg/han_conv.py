"""PyG's HANConv on the fused kernels."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.typing import PairTensor

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.hetero import Relation
from hetkern.ops.attention import attention
from hetkern.ops.checks import check_tensor
from hetkern.ops.fused import WIDEST_TILE, dense_backend
from hetkern.ops.path_scores import path_scores
from hetkern.ops.stacked import stacked
from hetkern.pyg.cache import Graph, adjacencies_of
from hetkern.pyg.fused_layer import FusedLayer, as_pyg_takes, is_matrix, is_plain_linear, is_quicker_in_pyg
from hetkern.pyg.han_block import Block, by_destination, plan, request_for
from hetkern.pyg.joining import Joined
from hetkern.pyg.levels import BothLevels, NodeLevel
from hetkern.pyg.projection import projected
from hetkern.pyg.replay import run_replayed

# A layer of fewer edges times channels is bound by its launches. A node of a relation counts as four edges.
_SMALL_LAYER = {"cuda": 1 << 28, "cpu": 1 << 22}


class HANConv(FusedLayer, torch_geometric.nn.HANConv):
    """`torch_geometric.nn.HANConv`, with the same arguments, results and checkpoints.

    All relations into a node type run as one block-diagonal graph, and nothing is held for each edge. A small
    layer joins its connected types too. A large one does not, so that a type which the loss ignores costs no
    backward pass.
    """

    propagate_type: ClassVar = {"x": PairTensor, "alpha": PairTensor}

    def forward(
        self,
        x_dict: Mapping[str, Tensor],
        edge_index_dict: Mapping[Relation, Any],
        return_semantic_attention_weights: bool = False,
        *,
        edge_mask_dict: Mapping[Relation, Tensor] | None = None,
        return_attention_weights: bool = False,
    ) -> Any:
        """Embeds each node type that has incoming relations; the others get None.

        Args:
            x_dict: [nodes, in_channels] for each node type.
            edge_index_dict: for each relation, any graph that PyG takes, or a `hetkern.Adjacency`.
            return_semantic_attention_weights: also return each type's weights of its relations.
            edge_mask_dict: for some relations, a differentiable factor on each edge's weight after the softmax,
                [edges] or [edges, heads].
            return_attention_weights: also return each relation's [edges, heads] weights, after dropout and masks.

        Returns:
            The embeddings, or a tuple of them and the weights asked for, in the order of the arguments.
        """
        if self.out_channels % self.heads:
            raise ValueError(f"out_channels must be a multiple of heads, got {self.out_channels} and {self.heads}")
        masks = {} if edge_mask_dict is None else edge_mask_dict
        by_edge = len(masks) > 0 or return_attention_weights
        first = next(iter(x_dict.values()), None)
        if not by_edge and is_quicker_in_pyg(first, edge_index_dict.values(), self.out_channels):
            return super().forward(x_dict, edge_index_dict, return_semantic_attention_weights)
        graphs = self._fusable_graphs(x_dict, edge_index_dict, by_edge)
        if graphs is None:
            if by_edge:
                raise ValueError(
                    "edge_mask_dict and return_attention_weights need the fused kernels, which cannot serve this "
                    "call: it has hooks, an explainer, overridden steps, or features or graphs of another form"
                )
            listed = {relation: as_pyg_takes(graph) for relation, graph in edge_index_dict.items()}
            return super().forward(x_dict, listed, return_semantic_attention_weights)
        if unknown := [relation for relation in masks if relation not in graphs]:
            raise ValueError(f"edge_mask_dict names {unknown[0]}, which is not in edge_index_dict")

        proj, h, counts = self.proj, {}, {}
        for kind, x in x_dict.items():
            h[kind], counts[kind] = projected(proj[kind], x), x.shape[0]
        out: dict[str, Tensor | None] = dict.fromkeys(x_dict)
        if graphs and not (by_edge or return_semantic_attention_weights) and all(counts[dst] for _, _, dst in graphs):
            backend = dense_backend(None, self.q, suits=self.out_channels <= WIDEST_TILE, has_cpu=True)
            if backend != "torch":
                joined = self._is_small(counts, edge_index_dict) and not self._has_gradient_hooks(x_dict)
                return out | self._embed(h, graphs, counts, joined, backend)

        incoming = by_destination(graphs)
        blocks = [Block.of({kind: relations}, counts) for kind, relations in incoming.items()]
        betas, alphas = dict(out), {}
        for kind, block, adjacency in zip(incoming, blocks, self._adjacencies(graphs, blocks, by_edge), strict=True):
            edge_counts = {relation: _num_edges(graphs[relation]) for relation in block.relations} if by_edge else {}
            messages, alpha = self._attend(adjacency, h, block, edge_counts, masks, return_attention_weights)
            alphas.update(alpha)
            if counts[kind]:
                out[kind], betas[kind] = block.combine(messages, self.k_lin.weight, self.k_lin.bias, self.q)
            else:
                out[kind] = messages.flatten(1).to(self.q.dtype)
        asked: list[Any] = [betas] if return_semantic_attention_weights else []
        if return_attention_weights:
            asked.append({relation: alphas[relation] for relation in graphs})
        return (out, *asked) if asked else out

    def _fusable_graphs(
        self, x_dict: Mapping[str, Tensor], edge_index_dict: Mapping[Relation, Any], by_edge: bool
    ) -> dict[Relation, Graph] | None:
        features = list(x_dict.values())
        if not (features and all(map(is_matrix, features)) and self._can_fuse(features[0])):
            return None
        if not is_plain_linear(k_lin := self.k_lin) or k_lin.bias is None:
            return None
        counts, device, graphs = {kind: x.shape[0] for kind, x in x_dict.items()}, features[0].device, {}
        for relation, graph in edge_index_dict.items():
            src, _, dst = relation
            fusable = self._fusable(graph, (counts[src], counts[dst]), device, by_edge)
            if fusable is None:
                return None
            graphs[relation] = fusable
        return graphs

    def _is_small(self, counts: dict[str, int], given: Mapping[Relation, Any]) -> bool:
        work = sum([_num_edges(graph) + 4 * (counts[src] + counts[dst]) for (src, _, dst), graph in given.items()])
        return work * self.out_channels <= _SMALL_LAYER[self.q.device.type]

    def _has_gradient_hooks(self, x_dict: Mapping[str, Tensor]) -> bool:
        """Torch would call them with None where joined types have no gradient to give. Under PyG it calls none."""
        return any(x._backward_hooks or x._post_accumulate_grad_hooks for x in (*x_dict.values(), *self.parameters()))

    @torch.compiler.disable
    def _embed(
        self, h: dict[str, Tensor], graphs: dict[Relation, Graph], counts: dict[str, int], joined: bool, backend: str
    ) -> dict[str, Tensor]:
        """The destination types' embeddings, for an eager call that asks for nothing else."""
        blocks, request = plan(tuple(graphs), tuple(counts.items()), joined, self.flow != "source_to_target")
        k_lin, q, dropout = self.k_lin, self.q, self.dropout if self.training else 0.0
        out: dict[str, Tensor] = {}
        listed = [graphs[relation] for block in blocks for relation in block.relations]
        for block, adjacency in zip(blocks, adjacencies_of(listed, request, q.device), strict=True):
            node_level = NodeLevel(adjacency.layout, block.wiring, self.negative_slope, dropout, backend)
            inputs = [*itertools.chain(*self._parts(h, block)), k_lin.weight, k_lin.bias, q]
            step = Joined(BothLevels(node_level, block.groups))
            results = run_replayed(step, self, adjacency, inputs, seeded=dropout != 0)
            out.update(zip(block.kinds, results, strict=True))
        return out

    def _parts(self, h: dict[str, Tensor], block: Block) -> list[list[Tensor]]:
        """The block's projected tables, its source vectors and its destination vectors."""
        keys, lin_src, lin_dst = ["__".join(relation) for relation in block.relations], self.lin_src, self.lin_dst
        return [[h[table] for table in block.tables], [lin_src[key] for key in keys], [lin_dst[key] for key in keys]]

    def _adjacencies(self, graphs: dict[Relation, Graph], blocks: list[Block], by_edge: bool) -> Sequence[Adjacency]:
        groups = [[graphs[relation] for relation in block.relations] for block in blocks]
        num_edges = [sum([_num_edges(graph) for graph in group]) for group in groups] if by_edge else []
        request = request_for(blocks, self.flow != "source_to_target", ordered=by_edge)
        return adjacencies_of([graph for group in groups for graph in group], request, self.q.device, num_edges)

    def _attend(
        self,
        adjacency: Adjacency,
        h: dict[str, Tensor],
        block: Block,
        edge_counts: dict[Relation, int],
        masks: Mapping[Relation, Tensor],
        return_weights: bool,
    ) -> tuple[Tensor, dict[Relation, Tensor]]:
        """Node-level attention into one type: [relations * nodes, heads, width], and the weights if asked for."""
        tables, att_src, att_dst = (stacked(parts) for parts in self._parts(h, block))
        h_src, s_src, s_dst = path_scores(tables.unflatten(1, att_src.shape[1:]), att_src, att_dst, block.wiring)
        arguments = adjacency, h_src, s_src, s_dst, self.negative_slope, self.dropout if self.training else 0.0
        mask = None
        if any(relation in masks for relation in edge_counts):
            mask = stacked([_mask(masks, relation, count, s_dst) for relation, count in edge_counts.items()])
        if not return_weights:
            return attention(*arguments, edge_weight=mask), {}
        z, alpha = attention(*arguments, edge_weight=mask, return_weights=True)
        return z, dict(zip(edge_counts, alpha.to(self.q.dtype).split(list(edge_counts.values())), strict=True))


def _mask(masks: Mapping[Relation, Tensor], relation: Relation, count: int, s_dst: Tensor) -> Tensor:
    """A relation's mask as [edges, heads]."""
    heads = s_dst.shape[1]
    if relation not in masks:
        return s_dst.new_ones(()).expand(count, heads)
    mask = masks[relation]
    if isinstance(mask, Tensor):
        mask = mask.to(s_dst.dtype)
        mask = mask[:, None].expand(-1, heads) if mask.dim() == 1 else mask
    check_tensor(f"edge_mask_dict[{relation}]", mask, (count, heads), s_dst.device)
    return mask


def _num_edges(graph: Graph) -> int:
    if isinstance(graph, Adjacency):
        return graph.num_edges
    return graph.shape[1] if graph.layout == torch.strided else graph._nnz()
