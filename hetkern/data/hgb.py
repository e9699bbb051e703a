"""The folders and archives of the Heterogeneous Graph Benchmark (Lv et al., KDD 2021)."""

import json
import re
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hetkern.data.files import check_bytes, check_members, notice, parse_lines, reading
from hetkern.data.labelling import hold_out, multi_label_rows
from hetkern.graph.fields import MAX_CLASSES, edge_set, quiet_sparse
from hetkern.graph.hetero import HeteroGraph, Relation

Folder = Path | zipfile.Path
# Features with fewer non-zeros than this are stored as CSR.
SPARSE_BELOW = 0.05


@dataclass
class _Nodes:
    """The nodes of one type, in the file's order."""

    numbers: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    features: list[np.ndarray] = field(default_factory=list)


def is_hgb(folder: Path) -> bool:
    return (folder / "node.dat").is_file()


def read_hgb_archive(path: Path) -> HeteroGraph:
    """Reads the one data set in a zip file, at any depth, without unpacking it to disk."""
    with reading(path), zipfile.ZipFile(path) as archive:
        check_members(archive.infolist())
        found = [name for name in archive.namelist() if PurePosixPath(name).name == "node.dat"]
        if len(found) != 1:
            raise ValueError(f"expected an HGB archive with one node.dat, got {found or 'none'}; unpack any other")
        try:
            return _read(path, zipfile.Path(archive, found[0].removesuffix("node.dat")))
        except ValueError:
            # A member's checksum comes at its end, so damage shows first as a line that makes no sense.
            if damaged := archive.testzip():
                with reading(damaged):
                    raise zipfile.BadZipFile("its checksum is wrong") from None
            raise


def read_hgb(folder: Path) -> HeteroGraph:
    with reading(folder):
        check_bytes("its content", sum(path.stat().st_size for path in folder.glob("*.dat*")))
        return _read(folder, folder)


def _read(source: Path, folder: Folder) -> HeteroGraph:
    with reading("info.dat"):
        type_names, link_names, class_names = _names(folder)
    with reading("node.dat"):
        by_number = _read_nodes(folder)
    kinds = {number: type_names.get(number, f"type{number}") for number in by_number}
    nodes = {kinds[number]: group for number, group in by_number.items()}
    if len(nodes) != len(by_number):
        raise ValueError(f"two node types have one name: {kinds}")
    with reading("link.dat"):
        edges = _read_links(source, folder, nodes, link_names)
    return HeteroGraph(
        {kind: len(group.numbers) for kind, group in nodes.items()},
        edges,
        x={kind: _stacked(group.features) for kind, group in nodes.items() if group.features},
        ids={kind: _ids(group) for kind, group in nodes.items()},
        **_read_labels(source, folder, nodes, {kinds.get(number): names for number, names in class_names.items()}),
    )


def _lines(folder: Folder, name: str) -> Iterator[str]:
    if not (folder / name).is_file():
        raise ValueError("the file is missing")
    with (folder / name).open(encoding="utf-8-sig") as file:
        yield from file


def _matrix(lines: Iterable[str], dtype: type, **options: Any) -> np.ndarray:
    """[rows, columns] of numbers with no header. The options are those of `numpy.loadtxt`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*contained no data")
        try:
            return np.loadtxt(lines, dtype, ndmin=2, comments=None, **options)
        except ValueError as error:
            # NumPy counts a bad cell's row from 0, and goes on to advise on its own arguments.
            text = re.sub(r"(?<=at row )\d+(?=, column)", lambda row: str(int(row[0]) + 1), str(error))
            raise ValueError(text.partition("; use `usecols`")[0]) from None


def _names(folder: Folder) -> tuple[dict[int, str], dict[int, str], dict[int, list[str]]]:
    """The names of the node types, the relations and each type's classes, as far as the files give them."""
    text = "".join(_lines(folder, "info.dat")) if (folder / "info.dat").is_file() else ""
    if text.lstrip().startswith("{"):
        info = json.loads(text)
        try:
            types = info["node.dat"].get("node type", info["node.dat"])
            links = info.get("link.dat", {}).get("link type", {})
            labels = info.get("label.dat", {}).get("node type", {})
            return (
                {int(number): str(name) for number, name in types.items()},
                {int(number): str(link["meaning"]) for number, link in links.items()},
                {int(number): [names[str(i)] for i in range(len(names))] for number, names in labels.items()},
            )
        except (KeyError, AttributeError) as error:
            raise ValueError(f"the names are not laid out as in HGB ({error})") from None
    # Freebase lists "0<TAB>BOOK" in a plain info.dat, and some later sets list "paper 0" in meta.dat.
    listed = text.partition("TYPE\tMEANING\n")[2].partition("\n\n")[0]
    types = {int(number): name.lower() for number, name in re.findall(r"^(\d+)\t+(\S+)$", listed, re.M)}
    if not types and (folder / "meta.dat").is_file():
        listed = "".join(_lines(folder, "meta.dat"))
        types = {int(number): name for name, number in re.findall(r"^([A-Za-z]\w*) (\d+)$", listed, re.M)}
    links = {int(number): name for number, name in re.findall(r"^(\d+)\t+\d+\t+\d+\t+(\S+)$", text, re.M)}
    return types, links, {}


def _read_nodes(folder: Folder) -> dict[int, _Nodes]:
    nodes: dict[int, _Nodes] = defaultdict(_Nodes)
    widths: dict[int, int] = {}
    seen: set[int] = set()

    def parse(line: str) -> tuple[int, int, str, np.ndarray]:
        first, name, third, text = _fields(line, "id, name, type and perhaps features")
        number, kind = int(first), int(third)
        if number in seen:
            raise ValueError(f"node {number} is listed twice")
        seen.add(number)
        values = _matrix([text], np.float32, delimiter=",")[0] if text.strip() else np.empty(0)
        if len(values) != widths.setdefault(kind, len(values)):
            raise ValueError(f"node {number} has {len(values)} features, but the first of its type has {widths[kind]}")
        if not np.isfinite(values).all():
            raise ValueError(f"node {number} has a feature that is NaN or infinite")
        return kind, number, name, values

    for kind, number, name, values in parse_lines(_lines(folder, "node.dat"), parse):
        nodes[kind].numbers.append(number)
        nodes[kind].names.append(name.strip())
        nodes[kind].features += [values] if len(values) else []
    if not nodes:
        raise ValueError("the file is empty")
    return dict(sorted(nodes.items()))


def _fields(line: str, expected: str) -> list[str]:
    fields = line.split("\t")
    if len(fields) not in (3, 4):
        raise ValueError(f"expected {expected} between tabs, got {len(fields)} field(s)")
    return [*fields, ""][:4]


@quiet_sparse()
def _stacked(rows: list[np.ndarray]) -> Tensor:
    x = torch.from_numpy(np.stack(rows))
    return x.to_sparse_csr() if x.count_nonzero() < SPARSE_BELOW * x.numel() else x


def _ids(nodes: _Nodes) -> list[str]:
    """Each node's name, with its number where the name is shared, or its number alone where it has none."""
    uses = Counter(nodes.names)
    pairs = zip(nodes.numbers, nodes.names, strict=True)
    return [str(number) if not name else name if uses[name] == 1 else f"{name}#{number}" for number, name in pairs]


def _read_links(
    source: Path, folder: Folder, nodes: dict[str, _Nodes], names: dict[int, str]
) -> dict[Relation, Tensor]:
    links = _matrix(_lines(folder, "link.dat"), np.float64)
    if not len(links) or links.shape[1] not in (3, 4):
        raise ValueError(f"expected rows of source, destination, relation and weight, got shape {list(links.shape)}")
    for row in np.flatnonzero(~(np.abs(links[:, 2]) < 2**31) | (links[:, 2] != links[:, 2].round()))[:1]:
        raise ValueError(f"row {row + 1}: a relation must be a whole number, got {links[row, 2]}")
    if (links[:, 3:] != 1).any():
        notice("%s: the weights in link.dat are not used", source)
    counts = [len(group.numbers) for group in nodes.values()]
    numbers = np.concatenate([np.array(group.numbers, np.int64) for group in nodes.values()])
    order = numbers.argsort()
    at = order[numbers[order].searchsorted(links[:, :2]).clip(max=len(order) - 1)]
    for row, end in np.argwhere(numbers[at] != links[:, :2])[:1]:
        raise ValueError(f"row {row + 1}: node {links[row, end]:.15g} is not in node.dat")
    kind, local = np.arange(len(counts)).repeat(counts)[at], np.concatenate([np.arange(n) for n in counts])[at]
    edges: dict[Relation, Tensor] = {}
    for number in np.unique(links[:, 2].astype(np.int64)).tolist():
        rows = np.flatnonzero(links[:, 2] == number)
        for row in rows[(kind[rows] != kind[rows[0]]).any(1)][:1]:
            raise ValueError(f"row {row + 1}: relation {number} joins other node types than in row {rows[0] + 1}")
        (src, num_src), (dst, num_dst) = ((list(nodes)[end], counts[end]) for end in kind[rows[0]])
        reverse = edge_set("the relation", local[rows].T[::-1], num_dst, num_src)
        if any((key[0], key[2]) == (dst, src) and torch.equal(pairs, reverse) for key, pairs in edges.items()):
            continue
        words = names.get(number, "").split("-")
        name = words[1].lower() if len(words) == 3 and words[1] else "to"
        edges[src, f"{name}_{number}" if (src, name, dst) in edges else name, dst] = edge_set(
            "the relation", reverse.flip(0), num_src, num_dst
        )
    return edges


def _read_labels(
    source: Path, folder: Folder, nodes: dict[str, _Nodes], names: dict[str | None, list[str]]
) -> dict[str, Any]:
    """The `y`, `splits` and `classes` of the graph."""
    places = {number: (kind, i) for kind, group in nodes.items() for i, number in enumerate(group.numbers)}
    seen: dict[int, str] = {}

    def parse(line: str) -> tuple[str, int, list[int]]:
        first, _, _, text = _fields(line, "id, name, type and classes")
        number = int(first)
        if number not in places:
            raise ValueError(f"node {number} is not in node.dat")
        if number in seen:
            raise ValueError(f"node {number} is in {seen[number]} already, and splits must not overlap")
        seen[number] = file
        kind, node = places[number]
        classes = [int(value) for value in text.split(",")] if text.strip() else []
        limit = len(names.get(kind, ())) or MAX_CLASSES
        if not all(0 <= value < limit for value in classes):
            raise ValueError(f"expected classes from 0 to {limit - 1}, got {classes}")
        return kind, node, classes

    parts = []
    for file in "label.dat", "label.dat.test":
        with reading(file):
            rows = list(parse_lines(_lines(folder, file), parse)) if (folder / file).is_file() else []
        parts.append([row for row in rows if row[2]])
        if len(parts[-1]) < len(rows):
            notice("%s: %d nodes in %s have no class, and stay unlabelled", source, len(rows) - len(parts[-1]), file)
    rows = parts[0] + parts[1]
    kinds = sorted({kind for kind, _, _ in rows})
    if not kinds:
        return {}
    if len(kinds) > 1:
        raise ValueError(f"label.dat must label one node type, got {kinds}")
    y = _label_array(rows, len(nodes[kinds[0]].numbers), len(names.get(kinds[0], ())))
    train, test = (np.array([node for _, node, _ in part], np.int64) for part in parts)
    classes = {kind: names[kind] for kind in kinds if names.get(kind)}
    return {"y": {kinds[0]: y}, "splits": {"hgb": (*hold_out(source, train, y), test)}, "classes": classes}


def _label_array(rows: list[tuple[str, int, list[int]]], count: int, width: int) -> np.ndarray:
    nodes = np.array([node for _, node, classes in rows for _ in classes])
    values = np.array([value for _, _, classes in rows for value in classes])
    if len(nodes) == len(rows):
        y = np.full(count, -1)
        y[nodes] = values
        return y
    return multi_label_rows(count, width or int(values.max()) + 1, nodes, values)
