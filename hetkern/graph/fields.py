"""Checks each field of a `HeteroGraph` and brings it to its one stored form."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetkern.graph.indexing import check_ids, check_integers, pair_keys, whole_number

# A model has weights for each feature and each class, so a wild count would exhaust memory far from its cause.
MAX_WIDTH = 2**24
MAX_CLASSES = 2**20


@contextlib.contextmanager
def quiet_sparse() -> Iterator[None]:
    """Keeps torch's one-time notices about sparse tensors, which a user cannot act on, out of the terminal."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        yield


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"{what} must be a name of printable characters, got {name!r}")


def check_type(name: str, kind: str, num_nodes: Mapping[str, int]) -> None:
    if kind not in num_nodes:
        raise ValueError(f"{name} names the node type {kind!r}, but the types are {list(num_nodes)}")


def node_count(kind: str, count: Any) -> int:
    check_name("a node type", kind)
    return whole_number(f"num_nodes[{kind!r}]", count, 0)


@quiet_sparse()
def as_tensor(what: str, value: Any) -> Tensor:
    """A tensor from a tensor, an array, a list or a SciPy sparse matrix."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "tocoo"):
        matrix = value.tocoo()
        places = torch.from_numpy(np.stack([matrix.row, matrix.col]))
        return torch.sparse_coo_tensor(places, as_tensor(what, matrix.data), matrix.shape, check_invariants=True)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{what} must hold numbers, got {array.dtype}")
    dtype = array.dtype.newbyteorder("=") if array.size else np.int64
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def edge_set(what: str, edges: Any, num_src: int, num_dst: int) -> Tensor:
    """int64 [2, edges], sorted by source and then destination, each pair once."""
    edges = as_tensor(what, edges)
    if edges.layout != torch.strided:
        if edges.shape != (num_src, num_dst):
            raise ValueError(f"{what}, as a matrix, must have shape [{num_src}, {num_dst}], got {list(edges.shape)}")
        matrix = edges.to_sparse_coo().coalesce()
        edges = matrix.indices()[:, matrix.values() != 0]
    edges = check_integers(what, edges, dims=2)
    if edges.shape[0] != 2:
        raise ValueError(f"{what} must have shape [2, edges], got {list(edges.shape)}")
    check_ids(edges, {f"a source in {what}": num_src, f"a destination in {what}": num_dst})
    keys = pair_keys(edges[0], edges[1])
    if bool((keys[1:] > keys[:-1]).all()):
        return edges.long().contiguous()
    keys = _sorted_distinct(keys)
    pairs = keys.new_empty(2, len(keys))
    pairs[1], pairs[0] = keys.view(torch.int32).view(-1, 2).T  # little-endian: the source is the second half
    return pairs


def _sorted_distinct(keys: Tensor) -> Tensor:
    if not keys.is_cpu:
        return keys.unique()
    # numpy's vectorised sort is several times as fast as torch's.
    values = keys.numpy()
    values.sort()
    new = np.append(True, values[1:] != values[:-1])
    return keys if new.all() else torch.from_numpy(values[new])


@quiet_sparse()
def features(what: str, x: Any, count: int) -> Tensor:
    """Finite float32 [count, width], dense or CSR. A dense half-precision tensor, which may be huge, is not copied."""
    half = isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16)
    x = as_tensor(what, x)
    if x.dim() != 2 or len(x) != count or not 0 < x.shape[1] <= MAX_WIDTH:
        raise ValueError(f"{what} must have shape [{count}, 1 to {MAX_WIDTH:,}], got {list(x.shape)}")
    if x.is_complex():
        raise TypeError(f"{what} must hold real numbers, got {x.dtype}")
    dense = x.layout == torch.strided
    x = (x if half else x.float()).contiguous() if dense else x.float().to_sparse_csr()
    values = x.detach().view(-1) if dense else x.values()
    if len(values) and not all(extreme.isfinite() for extreme in values.aminmax()):
        at = int((~values.isfinite()).byte().argmax())
        if dense:
            node, column = divmod(at, x.shape[1])
        else:
            node, column = int((x.crow_indices() <= at).sum()) - 1, int(x.col_indices()[at])
        came = "NaN" if values[at].isnan() else "a value that is infinite in float32"
        raise ValueError(f"{what} must be finite, but holds {came} at node {node}, column {column}")
    return x


@quiet_sparse()
def labels(what: str, y: Any, count: int, names: list[str] | None) -> Tensor:
    """int64 [count] or [count, classes]."""
    y = as_tensor(what, y).to_dense()
    if y.is_floating_point() and not bool((y == y.long()).all()):
        raise ValueError(f"{what} must hold whole numbers, with -1 for a node that has no label")
    y = y.long()
    if y.dim() == 2 and y.shape[1] == 1 and names is None:
        y = y[:, 0]
    if y.dim() not in (1, 2) or len(y) != count or y.shape[1:] == (0,):
        raise ValueError(f"{what} must have shape [{count}] or [{count}, classes], got {list(y.shape)}")
    if y.dim() == 1:
        classes = MAX_CLASSES if names is None else len(names)
        wrong, expected = (y < -1) | (y >= classes), f"a class below {classes:,}, or -1 for none"
    else:
        if names is not None and len(names) != y.shape[1]:
            raise ValueError(f"{what} has {y.shape[1]} columns, but there are {len(names)} class names")
        wrong, expected = ~(((y == 0) | (y == 1)).all(1) | (y == -1).all(1)), "a row of 0 and 1, or of -1 for none"
    if wrong.any():
        node = int(wrong.nonzero()[0])
        raise ValueError(f"{what} holds {y[node].tolist()} at node {node}; expected {expected}")
    return y


def split_parts(what: str, parts: Any, labelled: Tensor) -> list[Tensor]:
    """Three disjoint int64 lists of nodes, each of which is marked in `labelled`."""
    names = ("train", "val", "test")
    if not isinstance(parts, tuple | list) or len(parts) != len(names):
        raise TypeError(f"{what} must be three lists of nodes: (train, val, test)")
    checked = {}
    for name, part in zip(names, parts, strict=True):
        where = f"{what}.{name}"
        part = as_tensor(where, part)
        if part.dtype == torch.bool and part.shape == labelled.shape:
            part = part.nonzero()[:, 0]
        checked[name] = part = check_integers(where, part, dims=1).to(labelled.device, torch.int64)
        check_ids(part[None], {f"a node in {where}": len(labelled)})
        if not labelled[part].all():
            raise ValueError(f"{where} holds node {int(part[~labelled[part]][0])}, which has no label")
    repeated = (torch.cat(list(checked.values())).bincount() > 1).nonzero()
    if len(repeated):
        node = int(repeated[0])
        places = [name for name, part in checked.items() for _ in range(min(2, int((part == node).sum())))]
        raise ValueError(f"{what} overlaps: node {node} is in {' and in '.join(places)}")
    return list(checked.values())


def distinct_names(what: str, values: Iterable[Any]) -> list[str]:
    names = list(map(str, values.tolist() if isinstance(values, np.ndarray | Tensor) else values))
    if len(set(names)) < len(names):
        raise ValueError(f"{what} holds {Counter(names).most_common(1)[0][0]!r} more than once")
    return names
