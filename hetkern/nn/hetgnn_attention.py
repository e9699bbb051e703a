"""HetGNN's attention over a node's own content and its summary of each neighbour type."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.handle import handle_of
from hetkern.graph.layout import Layout
from hetkern.ops.attention import attention
from hetkern.ops.attention_registered import attention_op
from hetkern.ops.capture_cache import CaptureCache

NEGATIVE_SLOPE = 0.01
_adjacencies = CaptureCache(8)


class TypeAttention(nn.Module):
    """Mixes each centre's candidates c, of which the first is its own content f:

        alpha = softmax over c of LeakyReLU(u . [f; c]),   out = sum of alpha_c * c

    Args:
        num_types: how many centre types there are. Each has its own u.
        dim: the width of a candidate.
        backend: of `hetkern.attention`.

    Shapes:
        candidates [choices, centres, dim], missing bool [choices, centres], and the number of each centre's
        type, int64 [centres] -> out [centres, dim], and alpha [centres, choices] if asked for
    """

    def __init__(self, num_types: int, dim: int, backend: str | None = None) -> None:
        super().__init__()
        self.backend = backend
        self.u = nn.Parameter(torch.empty(num_types, 2 * dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.u.shape[1] ** -0.5
        nn.init.uniform_(self.u, -bound, bound)

    def forward(
        self, candidates: Tensor, missing: Tensor, types: Tensor, return_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        choices, centres, dim = candidates.shape
        # Scoring by every type's u and picking one is a single product, and small beside the LSTMs.
        by_type = linear(candidates, self.u.view(-1, dim)).unflatten(2, (-1, 2))
        scores = by_type.gather(2, types.view(1, centres, 1, 1).expand(choices, centres, 1, 2))
        s_dst, s_src = scores[0, :, :, 0], scores[:, :, 0, 1].masked_fill(missing, -torch.inf)
        inputs = candidates.reshape(-1, 1, dim), s_src.reshape(-1, 1), s_dst, NEGATIVE_SLOPE
        if torch.compiler.is_compiling():
            handle = _candidates_handle(missing)
            out = attention_op(handle, *inputs, 0.0, None, None, None, self.backend, torch.is_grad_enabled())[0]
        else:
            out = attention(_candidates(missing), *inputs, backend=self.backend)
        weights = leaky_relu(s_src.T + s_dst, NEGATIVE_SLOPE).softmax(1) if return_weights else None
        return out.squeeze(1), weights


def _candidates(missing: Tensor) -> Adjacency:
    key = missing.shape, missing.device
    return _adjacencies.get(key, missing.device, lambda: _each_to_its_centre(*key))


def _each_to_its_centre(shape: Sequence[int], device: torch.device) -> Adjacency:
    choices, centres = shape
    sources = torch.arange(choices * centres, dtype=torch.int32, device=device).view(choices, centres).T.flatten()
    indptr = torch.arange(centres + 1, device=device) * choices
    return Adjacency(Layout(choices * centres, indptr, sources, distinct=True))


@torch.library.custom_op("hetkern::candidates_handle", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _candidates_handle(missing: Tensor) -> Tensor:
    """Looks the adjacency up when the compiled code runs, so that the code depends on no batch size."""
    return handle_of(_candidates(missing).layout)


@_candidates_handle.register_fake
def _(missing: Tensor) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")
