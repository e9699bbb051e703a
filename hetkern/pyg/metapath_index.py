"""An edge index that is multiplied out only when something reads it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hetkern.graph.adjacency import Adjacency
from hetkern.graph.handle import layout_of
from hetkern.graph.indexing import group_by
from hetkern.graph.memory import MetapathTooLargeError, available_bytes, in_bytes

aten = torch.ops.aten
_BYTES_TO_LIST_AN_EDGE = 48  # the edges before and after sorting, and their order


class MetaPathIndex(Tensor):
    """The [2, edges] index of a meta-path, held as an `Adjacency`.

    hetkern's layers run on that adjacency, and copying, moving and pickling keep it. Any other use lists the edges,
    sorted by source, and from then on this is a wrapper of that plain tensor.

    Attributes:
        held: the adjacency's handle, or the listed edges.
        num_nodes: (sources, destinations).
    """

    held: Tensor
    num_nodes: tuple[int, int]
    _aliases: "weakref.WeakValueDictionary[int, MetaPathIndex]"  # itself, and what `detach` and `.data` made of it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, held: Tensor, num_nodes: tuple[int, int], shape: Any, dtype: torch.dtype, device: Any) -> Any:
        index = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        index.held, index.num_nodes = held, num_nodes
        index._aliases = weakref.WeakValueDictionary({id(index): index})
        return index

    @staticmethod
    def of(adjacency: Adjacency, dtype: torch.dtype = torch.int64) -> "MetaPathIndex":
        return MetaPathIndex(adjacency.handle, adjacency.size, (2, adjacency.num_edges), dtype, adjacency.device)

    @property
    def adjacency(self) -> Adjacency | None:
        """None once the edges are listed, since they may then be edited."""
        return Adjacency(layout_of(self.held)) if self.held.dim() == 1 else None

    @torch.compiler.disable
    def listed(self) -> Tensor:
        """The plain tensor that this stands for."""
        if self.held.dim() == 1:
            if (needed := self.shape[1] * _BYTES_TO_LIST_AN_EDGE) > available_bytes(self.device):
                raise MetapathTooLargeError(
                    f"listing this meta-path's {self.shape[1]:,} edges needs {in_bytes(needed)}, more than is free; "
                    "only hetkern's layers take it as it is"
                )
            with torch.inference_mode(False):
                edges = layout_of(self.held).edge_index().to(self.dtype)
                edges = edges[:, group_by(edges[0].int(), self.num_nodes[0])[1]]
            for alias in self._aliases.values():
                alias.held = edges
        return self.held

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        index = args[0]
        if func.overloadpacket is aten.to:  # arrives whole in inference mode
            return func.decompose(*args, **kwargs)
        if func is aten.detach.default or (func is aten.clone.default and index.held.dim() == 1):
            other = MetaPathIndex(index.held, index.num_nodes, index.shape, index.dtype, index.device)
            if func is aten.detach.default:
                other._aliases = index._aliases
                other._aliases[id(other)] = other
            return other
        if func is aten._to_copy.default and (adjacency := index.adjacency) is not None:
            dtype = kwargs.get("dtype") or index.dtype
            if dtype in (torch.int32, torch.int64):
                return cls.of(adjacency.to(kwargs.get("device") or index.device), dtype)
        if torch.Tag.inplace_view in func.tags and isinstance(index, cls):
            raise TypeError(f"{func} cannot reshape a MetaPathIndex in place; call it on `index.listed().clone()`")
        args, kwargs = tree_map_only(cls, cls.listed, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["held"], (self.num_nodes, self.dtype, self.device)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "MetaPathIndex":
        num_nodes, dtype, device = context
        return MetaPathIndex(inner["held"], num_nodes, shape, dtype, device)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        adjacency = self.adjacency
        return self.held.__reduce_ex__(protocol) if adjacency is None else (MetaPathIndex.of, (adjacency, self.dtype))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"MetaPathIndex(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    # These read a tensor's memory without dispatching an op.

    def tolist(self) -> list[Any]:
        return self.listed().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.listed().numpy(force=force)

    def data_ptr(self) -> int:
        return self.listed().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self.listed().__dlpack__(**options)

    def share_memory_(self) -> "MetaPathIndex":
        self.listed().share_memory_()
        return self
