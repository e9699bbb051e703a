"""A graph as one .npz file of plain arrays. docs/data.md lists the keys."""

import contextlib
import json
import math
import mmap
import os
import struct
import sys
import tokenize
import zipfile
import zlib
from collections import defaultdict
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from hetkern.data.files import check_members, check_nodes, reading, writing
from hetkern.graph.fields import as_tensor, quiet_sparse
from hetkern.graph.hetero import HeteroGraph, Split
from hetkern.graph.indexing import check_integers

VERSION = 1
CSR_PARTS = ("indptr", "indices", "data", "shape")

# Of a zip member's own header: the fixed part, which ends in the lengths of the name and extra field that follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = 0xD935
_SAMPLE_BYTES = 1 << 18
# Without MAP_NORESERVE, Linux refuses a private map that is larger than memory.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def write_npz(graph: HeteroGraph, path: str | os.PathLike[str], compress: bool) -> None:
    # The fastest level of compression comes close to the others on ids and features.
    with writing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for key, array in _arrays(graph.to("cpu")).items():
            name = "/".join(part.replace("%", "%25").replace("/", "%2F") for part in key)
            packed = compress and (key[0] != "x" or _compresses(array))
            entry = f"{name}.npy" if packed else _aligned(f"{name}.npy", file.tell())
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def is_npz(path: Path) -> bool:
    """By its name or, since `save` takes any name, by its content."""
    if path.suffix.lower() == ".npz":
        return True
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())
    return False


def read_npz(path: Path, map_features: bool = False) -> HeteroGraph:
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            mapped = [member for member in archive.infolist() if map_features and member.filename.startswith("x/")]
            check_members([member for member in archive.infolist() if member not in mapped or member.flag_bits & 1])
            arrays: dict[tuple[str, ...], Any] = {}
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                key = tuple(part.replace("%2F", "/").replace("%25", "%") for part in name.split("/"))
                with reading(name):
                    arrays[key] = (
                        _map_array(path, archive, member) if member in mapped else _read_array(archive, member)
                    )
        return _graph(arrays)


def _arrays(graph: HeteroGraph) -> dict[tuple[str, ...], np.ndarray]:
    arrays: dict[tuple[str, ...], np.ndarray] = {}
    for kind, count in graph.num_nodes.items():
        check_nodes(kind, count)
        arrays["num_nodes", kind] = np.array(count, dtype=np.int64)
    for relation, edges in graph.edges.items():
        arrays["edge", *relation] = edges.int().numpy()
    for kind, x in graph.x.items():
        if x.is_sparse_csr:
            indptr = x.crow_indices().to(torch.int32 if len(x.values()) < 2**31 else torch.int64)
            parts = indptr, x.col_indices().int(), x.values().detach(), torch.tensor(x.shape)
            arrays |= {("x_csr", kind, name): part.numpy() for name, part in zip(CSR_PARTS, parts, strict=True)}
        else:
            arrays["x", kind] = (x.float() if x.dtype == torch.bfloat16 else x).detach().numpy()
    for kind, y in graph.y.items():
        arrays["y", kind] = y.int().numpy()
    for name, split in graph.splits.items():
        arrays |= {("split", name, part): nodes.int().numpy() for part, nodes in split._asdict().items()}
    texts: dict[tuple[str, ...], Any] = {("ids", kind): ids.tolist() for kind, ids in graph.ids.items()}
    texts |= {("classes", kind): names for kind, names in graph.classes.items()}
    texts |= {("encoders",): graph.encoders} if graph.encoders else {}
    if texts:
        arrays["version",] = np.array(VERSION, dtype=np.int64)
    return arrays | {key: np.frombuffer(json.dumps(value).encode(), np.uint8) for key, value in texts.items()}


def _compresses(x: np.ndarray) -> bool:
    """Measured or learnt features hardly shrink, and packing them would be most of the time to save and to load."""
    sample = x[:: 1 + x.nbytes // _SAMPLE_BYTES].tobytes()
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)


def _aligned(name: str, start: int) -> zipfile.ZipInfo:
    """An uncompressed member at `start`, its header padded so that its content starts on a multiple of 64."""
    entry = zipfile.ZipInfo(name)
    padding = -(start + _MEMBER_HEADER.size + len(name.encode()) + _ZIP64_FIELD_BYTES + 4) % 64
    entry.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
    return entry


def _read_header(file: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Holds the header's claim against the member's size before anything is allocated for it."""
    first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    try:
        shape, by_column, dtype = read(file)
    except (SyntaxError, tokenize.TokenError):
        raise ValueError("the array's header is corrupt") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; save plain arrays")
    declared, held = math.prod(shape) * max(1, dtype.itemsize), size - file.tell()
    if declared != held:
        raise ValueError(f"the array is corrupt: shape {list(shape)} needs {declared:,} bytes, got {held:,}")
    return shape, by_column, dtype


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as file:
        _read_header(file, member.file_size)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _map_array(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Tensor:
    """The member where it lies on disk. Writing to the tensor leaves the file alone."""
    with archive.open(member) as content:
        shape, by_column, dtype = _read_header(content, member.file_size)
        start = member.header_offset + _MEMBER_HEADER.size + content.tell()
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _NO_RESERVE)
    start += sum(_MEMBER_HEADER.unpack_from(pages, member.header_offset))
    if member.compress_type != zipfile.ZIP_STORED or by_column or dtype not in ("f2", "f4") or start % dtype.itemsize:
        raise ValueError("to map features, write the file with save(path, compress=False) or convert --no-compress")
    return torch.from_numpy(np.frombuffer(pages, dtype, math.prod(shape), start).reshape(shape))


def _graph(arrays: dict[tuple[str, ...], Any]) -> HeteroGraph:
    version = arrays.pop(("version",), np.array(VERSION)).tolist()
    if version != VERSION:
        raise ValueError(f"the file has format version {version}, but this hetkern reads {VERSION}; upgrade it")
    if not any(key[0] == "num_nodes" for key in arrays):
        raise ValueError("the file is not a graph: it has no num_nodes/<type> key")
    given: dict[str, dict[Any, Any]] = defaultdict(dict, edges={})
    groups: dict[tuple[str, str], dict[str, np.ndarray]] = defaultdict(dict)
    for key, array in arrays.items():
        match key:
            case ("num_nodes" | "x" | "y" as field, kind):
                given[field][kind] = array
            case ("edge", src, name, dst):
                given["edges"][src, name, dst] = array
            case ("x_csr" | "split" as field, name, part):
                groups[field, name][part] = array
            case ("ids" | "classes" as field, kind):
                given[field][kind] = _json(f"{field}/{kind}", array, list)
            case ("encoders",):
                given["encoders"] = _json("encoders", array, dict)
            case _:
                raise ValueError(f"the key {'/'.join(key)!r} is no part of a graph file")
    for (group, name), parts in groups.items():
        with reading(f"{group}/{name}"):
            if group == "split":
                given["splits"][name] = _all_of(parts, Split._fields)
            elif name in given["x"]:
                raise ValueError("the type has dense features too")
            else:
                given["x"][name] = _csr(*_all_of(parts, CSR_PARTS))
    graph = HeteroGraph(**given)
    for kind, count in graph.num_nodes.items():
        check_nodes(kind, count)
    return graph


def _all_of(parts: dict[str, np.ndarray], names: tuple[str, ...]) -> list[np.ndarray]:
    if set(parts) != set(names):
        raise ValueError(f"expected the keys {list(names)}, got {list(parts)}")
    return [parts[name] for name in names]


def _json(key: str, array: np.ndarray, expected: type) -> Any:
    with reading(key):
        if array.ndim > 1:
            raise ValueError(f"expected one dimension, got shape {list(array.shape)}")
        array = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
        value = json.loads(array.tobytes()) if array.dtype == np.uint8 else array.tolist()
        if not isinstance(value, expected):
            raise ValueError(f"expected a JSON {expected.__name__}, got {type(value).__name__}")
        return value


@quiet_sparse()
def _csr(*parts: np.ndarray) -> Tensor:
    indptr, indices, data, shape = (as_tensor(name, part) for name, part in zip(CSR_PARTS, parts, strict=True))
    indptr, indices = check_integers("indptr", indptr, 1).long(), check_integers("indices", indices, 1).long()
    size = check_integers("shape", shape, 1).tolist()
    if len(size) != 2 or min(size) < 0 or len(indptr) != size[0] + 1 or data.shape != indices.shape:
        raise ValueError(f"shape {size} does not fit {len(indptr)} indptr, {len(indices)} indices, {data.numel()} data")
    if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"indptr must rise from 0 to len(indices) = {len(indices)}")
    if ((indices < 0) | (indices >= size[1])).any():
        raise ValueError(f"a column in indices is out of range for {size[1]} columns")
    rows = torch.repeat_interleave(indptr.diff())
    if ((indices.diff() > 0) | (rows.diff() > 0)).all():
        return torch.sparse_csr_tensor(indptr, indices, data, size, check_invariants=False)
    # SciPy allows a row's columns in any order, and torch does not.
    return torch.sparse_coo_tensor(torch.stack([rows, indices]), data, size, check_invariants=False)
