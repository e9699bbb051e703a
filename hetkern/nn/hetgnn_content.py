"""HetGNN's encoder of what is known of each node."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hetkern.ops.bilstm_mean import bilstm_mean
from hetkern.ops.checks import HALF


def pooling_lstm(dim: int) -> nn.LSTM:
    """A Bi-LSTM whose inputs and outputs are both `dim` wide."""
    if dim < 2 or dim % 2:
        raise ValueError(f"dim must be a positive even number, half for each direction of the LSTM, got {dim}")
    return nn.LSTM(dim, dim // 2, batch_first=True, bidirectional=True)


class ContentEncoder(nn.Module):
    """The mean of a Bi-LSTM's outputs over a node's content items.

    An item that is not `dim` wide goes through a linear layer first.

    Args:
        widths: the width of each item, in the order that the LSTM reads them.
        dim: the width of the result.
        dropout: on the LSTM's inputs, while training.
        backend: of `hetkern.bilstm_mean`.

    Shapes:
        items [nodes, widths[i]], dense or sparse CSR -> [nodes, dim]
    """

    def __init__(self, widths: Sequence[int], dim: int = 128, dropout: float = 0.0, backend: str | None = None) -> None:
        super().__init__()
        if not widths or min(widths) < 1:
            raise ValueError(f"a node type needs one or more content items of positive width, got widths {widths}")
        self.backend = backend
        self.lstm = pooling_lstm(dim)
        self.projections = nn.ModuleList(nn.Identity() if width == dim else nn.Linear(width, dim) for width in widths)
        self.dropout = nn.Dropout(dropout)

    def forward(self, items: Sequence[Tensor]) -> Tensor:
        sequences = torch.stack([_projected(*pair) for pair in zip(self.projections, items, strict=True)], 1)
        return bilstm_mean(self.lstm, self.dropout(sequences), backend=self.backend)


def _projected(project: nn.Module, item: Tensor) -> Tensor:
    if item.layout == torch.strided:
        return project(item)
    if not (item.is_cpu and (item.dtype in HALF or torch.is_autocast_enabled("cpu"))):
        return project(item).to_dense()
    # The CPU has no sparse product in half precision.
    wide = torch.promote_types(item.dtype, torch.float32)
    parameters = {name: x.to(wide) for name, x in project.named_parameters()}
    with torch.autocast("cpu", enabled=False):
        return torch.func.functional_call(project, parameters, item.to(wide)).to_dense().to(item.dtype)
