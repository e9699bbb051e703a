"""What the drop-in layers share: telling the calls that the kernels serve from those that PyG's path must."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch_geometric import EdgeIndex
from torch_geometric.nn import Linear, MessagePassing, SumAggregation

from hetkern.graph.adjacency import Adjacency
from hetkern.ops.checks import is_plain
from hetkern.pyg.cache import Graph
from hetkern.pyg.metapath_index import MetaPathIndex

_GENERATED = ("propagate", "edge_updater")  # PyG writes these for each class
_STEPS = ("message", "aggregate", "update", "edge_update")
_TRACING_MODES = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)
# Up to this many edges times channels, PyG is quicker on the CPU than the plain torch that runs float64.
_FEW_MESSAGES = 1 << 21


class FusedLayer(MessagePassing):
    """A base class to list before the PyG layer that a drop-in derives from."""

    _overrides_a_step = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._overrides_a_step |= any(name in vars(cls) for name in _GENERATED) or any(
            not getattr(cls, name).__module__.startswith("torch_geometric.") for name in _STEPS
        )
        if not cls._overrides_a_step:
            # PyG would take the parent's generated code for the original, and so ignore an explainer's masks.
            for name in _GENERATED:
                setattr(cls, name, getattr(MessagePassing, name))

    def _can_fuse(self, x: Any) -> bool:
        """Whether nothing watches or alters the messages, which the kernels never hold."""
        if not (is_matrix(x) and (x.is_cuda or x.is_cpu)) or self._explain or self._overrides_a_step:
            return False
        if not is_plain(self.aggr_module, SumAggregation) or any(getattr(self, hooks) for hooks in _HOOKS):
            return False
        if any(name in self.__dict__ for name in (*_STEPS, "edge_updater")):
            return False
        own = self.__dict__.get("propagate")  # explainers leave one of these two behind
        if own is not None and getattr(own, "__func__", None) not in (type(self).propagate, MessagePassing.propagate):
            return False
        return torch.compiler.is_compiling() or not _is_transformed()

    def _fusable(self, graph: Any, size: tuple[int, int], device: torch.device, by_edge: bool) -> Graph | None:
        """The graph as `adjacencies_of` takes it. None leaves it to PyG, which also explains what is wrong with it."""
        forwards = self.flow == "source_to_target"
        if isinstance(graph, Adjacency):
            if graph.size != size or graph.device != device:
                raise ValueError(f"the features are for {size} nodes on {device}, but the graph is {graph}")
            return graph if forwards else None
        if not isinstance(graph, Tensor) or graph.device != device or not (forwards or size[0] == size[1]):
            return None
        if isinstance(graph, MetaPathIndex):
            return graph.held if forwards and graph.num_nodes == size and not by_edge else graph.listed()
        if isinstance(graph, EdgeIndex):
            fits = all(known in (None, count) for known, count in zip(graph.sparse_size(), size, strict=True))
            return graph.as_tensor() if fits else None
        if graph.layout == torch.strided:
            is_index = graph.dim() == 2 and graph.shape[0] == 2 and graph.dtype in (torch.int64, torch.int32)
            return graph if is_index else None
        is_sorted = graph.layout == torch.sparse_csr or (graph.layout == torch.sparse_coo and graph.is_coalesced())
        return graph if forwards and is_sorted and graph.shape == size[::-1] else None


def _is_transformed() -> bool:
    """Whether torch is tracing the call, or running it on batched, dual or fake tensors."""
    return (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
    )


def is_quicker_in_pyg(x: Any, graphs: Collection[Any], channels: int) -> bool:
    if not (is_matrix(x) and x.dtype == torch.float64 and x.is_cpu) or torch.compiler.is_compiling():
        return False
    # With int32 indices, torch 2.11 can give PyG's layers wrong gradients.
    listed = all(type(own) is Tensor and (own.layout, own.dtype) == (torch.strided, torch.int64) for own in graphs)
    return listed and sum([graph.numel() // 2 for graph in graphs]) * channels <= _FEW_MESSAGES


def as_pyg_takes(graph: Any) -> Any:
    return graph.edge_index() if isinstance(graph, Adjacency) else graph


def is_matrix(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2


def is_plain_linear(module: nn.Module) -> bool:
    return is_plain(module, nn.Linear, Linear)
