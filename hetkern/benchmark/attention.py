"""Attention as a call to time: ours, PyG's, and the sparse products that are the yardstick for both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hetkern.benchmark.timing import Call
from hetkern.graph.adjacency import Adjacency
from hetkern.graph.fields import quiet_sparse
from hetkern.graph.layout import Layout
from hetkern.ops.attention import attention


class AttentionCalls:
    """Calls on one graph and one set of random inputs: forward plus backward, or with `train=False` forward alone."""

    def __init__(
        self,
        adjacency: Adjacency,
        heads: int = 8,
        width: int = 8,
        dtype: torch.dtype = torch.float32,
        train: bool = True,
    ) -> None:
        self.adjacency, self.train, device = adjacency, train, adjacency.device
        self.h = torch.randn(adjacency.num_src, heads, width, dtype=dtype, device=device, requires_grad=train)
        self.scores = [torch.randn(nodes, heads, device=device, requires_grad=train) for nodes in adjacency.size]
        self.grad = torch.randn(adjacency.num_dst, heads, width, dtype=dtype, device=device)

    def hetkern(self, adjacency: Adjacency | None = None, **options: Any) -> Call:
        """`hetkern.attention`, on another form of the same edges if one is given."""
        return self._call(lambda *inputs: attention(adjacency or self.adjacency, *inputs, **options))

    def pyg(self, compiled: bool = False, dropout: float = 0.0) -> Call:
        """What PyG's GATConv and HANConv do with their edges. Static shapes are their fastest compiled form."""
        from torch_geometric.utils import scatter, softmax

        def layer(h: Tensor, s_src: Tensor, s_dst: Tensor, src: Tensor, dst: Tensor) -> Tensor:
            score = torch.nn.functional.leaky_relu(s_src.index_select(0, src) + s_dst.index_select(0, dst), 0.2)
            alpha = torch.nn.functional.dropout(softmax(score, dst, num_nodes=len(s_dst)), dropout).to(h.dtype)
            return scatter(h.index_select(0, src) * alpha[..., None], dst, dim_size=len(s_dst))

        if compiled:
            torch.compiler.reset()
        run, (src, dst) = torch.compile(layer, dynamic=False) if compiled else layer, self.adjacency.edge_index()
        return self._call(lambda h, s_src, s_dst: run(h, s_src, s_dst, src, dst))

    def spmm(self) -> Call:
        """One float32 `sparse CSR @ dense` for each pass, which moves a little less than attention must."""
        layout = self.adjacency.expanded().layout
        transposed = Layout(layout.num_dst, layout.by_src.indptr, layout.by_src.indices)
        values = torch.rand(layout.num_edges, device=layout.device)
        products = []
        # Both come from a transposition, which leaves each row's columns sorted.
        for rows, dense in (transposed.by_src, self.h), (layout.by_src, self.grad):
            with quiet_sparse():
                matrix = torch.sparse_csr_tensor(rows.indptr.int(), rows.indices, values, (rows.num_rows, len(dense)))
            products.append((matrix, dense.detach().flatten(1).float()))
        return lambda: [matrix @ dense for matrix, dense in products[: 1 + self.train]]

    def _call(self, forward: Callable[..., Tensor]) -> Call:
        inputs = self.h, *self.scores
        if self.train:
            return lambda: torch.autograd.grad(forward(*inputs), inputs, self.grad)
        return torch.no_grad()(lambda: forward(*inputs))
