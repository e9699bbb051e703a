"""PyG's HANConv on the fused kernels."""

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
from hetkern.ops.path_scores import path_scores
from hetkern.ops.paths import Group, Wiring
from hetkern.ops.plain.path_scores import stacked
from hetkern.ops.plain.semantic_attention import Scorer
from hetkern.ops.semantic_attention import semantic_attention
from hetkern.pyg.cache import Graph, adjacencies_of
from hetkern.pyg.conversion import Request
from hetkern.pyg.fused_layer import FusedLayer, as_pyg_takes, is_matrix, is_plain_linear


class HANConv(FusedLayer, torch_geometric.nn.HANConv):
    """`torch_geometric.nn.HANConv`, with the same arguments, results and checkpoints.

    All relations into a node type run as one block-diagonal graph, and nothing is held for each edge. Types
    stay apart so that, as in PyG, one that the loss does not reach costs no backward pass and gets no gradient.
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

        shape = self.heads, self.out_channels // self.heads
        h = {kind: self.proj[kind](x).view(x.shape[0], *shape) for kind, x in x_dict.items()}
        incoming: dict[str, list[Relation]] = {}
        for relation in graphs:
            incoming.setdefault(relation[2], []).append(relation)
        adjacencies = self._adjacencies(h, graphs, list(incoming.values()), by_edge)
        out: dict[str, Tensor | None] = dict.fromkeys(x_dict)
        betas, alphas = dict(out), {}
        for (kind, relations), adjacency in zip(incoming.items(), adjacencies, strict=True):
            counts = {relation: _num_edges(graphs[relation]) for relation in relations} if by_edge else {}
            messages, alpha = self._attend(adjacency, h, relations, counts, masks, return_attention_weights)
            out[kind], betas[kind] = self._combine(messages, Group(len(relations), h[kind].shape[0]))
            alphas.update(alpha)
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
        if not is_plain_linear(self.k_lin):
            return None
        counts, device, graphs = {kind: x.shape[0] for kind, x in x_dict.items()}, features[0].device, {}
        for relation, graph in edge_index_dict.items():
            src, _, dst = relation
            fusable = self._fusable(graph, (counts[src], counts[dst]), device, by_edge)
            if fusable is None:
                return None
            graphs[relation] = fusable
        return graphs

    def _adjacencies(
        self, h: dict[str, Tensor], graphs: dict[Relation, Graph], groups: list[list[Relation]], by_edge: bool
    ) -> Sequence[Adjacency]:
        relations = [relation for group in groups for relation in group]
        counts = {kind: rows.shape[0] for kind, rows in h.items()}
        request = Request(
            [counts[src] for src, _, _ in relations],
            [counts[dst] for _, _, dst in relations],
            [len(group) for group in groups],
            "\n".join(["/".join(relation) for relation in relations]),
            flipped=self.flow != "source_to_target",
            ordered=by_edge,
        )
        num_edges = [sum([_num_edges(graphs[relation]) for relation in group]) for group in groups] if by_edge else []
        return adjacencies_of([graphs[relation] for relation in relations], request, self.q.device, num_edges)

    def _attend(
        self,
        adjacency: Adjacency,
        h: dict[str, Tensor],
        relations: list[Relation],
        edge_counts: dict[Relation, int],
        masks: Mapping[Relation, Tensor],
        return_weights: bool,
    ) -> tuple[Tensor, dict[Relation, Tensor]]:
        """Node-level attention into one type: [relations * nodes, heads, width], and the weights if asked for."""
        kind, keys = relations[0][2], ["__".join(relation) for relation in relations]
        tables = list(dict.fromkeys([src for src, _, _ in relations] + [kind]))
        wiring = Wiring(
            tuple([h[table].shape[0] for table in tables]),
            tuple([tables.index(src) for src, _, _ in relations]),
            (tables.index(kind),) * len(relations),
            (h[kind].shape[0],) * len(relations),
        )
        att_src, att_dst = (stacked([vectors[key] for key in keys]) for vectors in (self.lin_src, self.lin_dst))
        h_src, s_src, s_dst = path_scores(stacked([h[table] for table in tables]), att_src, att_dst, wiring)
        arguments = adjacency, h_src, s_src, s_dst, self.negative_slope, self.dropout if self.training else 0.0
        mask = None
        if any(relation in masks for relation in edge_counts):
            mask = stacked([_mask(masks, relation, count, s_dst) for relation, count in edge_counts.items()])
        if not return_weights:
            return attention(*arguments, edge_weight=mask), {}
        z, alpha = attention(*arguments, edge_weight=mask, return_weights=True)
        return z, dict(zip(edge_counts, alpha.to(self.q.dtype).split(list(edge_counts.values())), strict=True))

    def _combine(self, messages: Tensor, group: Group) -> tuple[Tensor, Tensor | None]:
        """Semantic attention over one type's relations: its embeddings, and their weights."""
        messages = messages.flatten(1).to(self.q.dtype)
        if group.nodes == 0:
            return messages, None
        scorer = Scorer(self.k_lin.weight, self.k_lin.bias, self.q.squeeze(0))
        out, beta = semantic_attention(messages, [group], scorer, activation="relu")
        return out.to(messages.dtype), beta.to(messages.dtype)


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
