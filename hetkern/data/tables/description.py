"""The keys that describe tables, in a TOML file or as dicts. docs/data.md explains each."""

import codecs
import dataclasses
import difflib
import types
import typing
from dataclasses import dataclass, field
from typing import Any

from hetkern.data.files import reading
from hetkern.graph.fields import check_name
from hetkern.graph.hetero import Relation


@dataclass
class Source:
    """A table, and how it is written."""

    table: Any = None
    delimiter: str | None = None
    decimal: typing.Literal[".", ","] | None = None
    encoding: str = "utf-8"
    header: list[str] | None = None
    missing: list[str] | None = None
    separators: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'):
            raise ValueError(f"delimiter must be one ASCII character, got {self.delimiter!r}")
        if "" in self.separators.values():
            raise ValueError("a separator must not be empty")
        try:
            " ".encode(self.encoding)
        except LookupError:
            raise ValueError(f"encoding {self.encoding!r} is unknown; try 'utf-8', 'cp1252' or 'utf-16'") from None
        self.encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding

    def check_unused(self, *names: str) -> None:
        """Refuses keys that mean nothing in a section that has no table of its own."""
        blank = type(self)()
        for name in (*(key.name for key in dataclasses.fields(Source)), *names):
            if self.table is None and getattr(self, name) != getattr(blank, name):
                raise ValueError(f"{name} belongs beside a table, and this section has none")


@dataclass
class Nodes(Source):
    id: list[str] = field(default_factory=list)
    duplicates: typing.Literal["error", "first"] = "error"
    ignore_case: bool | None = None
    numbers: list[str] = field(default_factory=list)
    fill: typing.Literal["error", "mean"] = "error"
    scale: bool = True
    categories: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    max_values: int = 5000


@dataclass
class Edges(Source):
    relation: str = ""
    source: list[str] = field(default_factory=list)
    destination: list[str] = field(default_factory=list)

    @property
    def key(self) -> Relation:
        parts = [part.strip() for part in self.relation.split("/")]
        if len(parts) != 3 or not all(parts):
            raise ValueError(f'relation must be "source type/name/destination type", got {self.relation!r}')
        return parts[0], parts[1], parts[2]

    @property
    def own_end(self) -> int | None:
        """0 or 1: the end that is the row's own node, where the edges are columns of a node table."""
        return None if self.table is not None else int(bool(self.source))


@dataclass
class Labels(Source):
    type: str = ""
    id: str | None = None
    column: str = ""
    classes: list[str] | None = None
    multi_label: bool | None = None
    split: str | None = None
    val: float = 0.2
    test: float = 0.2
    seed: int = 0


@dataclass
class Description:
    nodes: dict[str, Nodes]
    edges: list[Edges]
    labels: Labels | None


def describe(given: dict[str, Any]) -> Description:
    """Checks everything that can be checked without opening a table."""
    _check_keys(given, ["version", "nodes", "edges", "labels"])
    if given.get("version", 1) != 1:
        raise ValueError(f"version is {given['version']!r}, but this hetkern reads version 1; upgrade it")
    if not isinstance(given.get("nodes", {}), dict):
        raise ValueError("write each node type as a section of its own: [nodes.TYPE]")
    if not isinstance(given.get("edges"), list) or not given["edges"]:
        raise ValueError("expected one or more relations, each in a section [[edges]], with two brackets")
    nodes = {}
    for kind, keys in given.get("nodes", {}).items():
        with reading(f"nodes.{kind}"):
            nodes[kind] = section = _section(Nodes, keys)
            section.check_unused("id", "duplicates", "numbers", "categories", "text")
            if section.max_values < 1:
                raise ValueError(f"max_values must be 1 or more, got {section.max_values}")
    edges = []
    for nth, keys in enumerate(given["edges"], 1):
        with reading(f"edges section {nth}"):
            edges.append(_checked_edges(_section(Edges, keys), nodes))
    with reading("labels"):
        labels = None if given.get("labels") is None else _checked_labels(_section(Labels, given["labels"]), nodes)
    return Description(nodes, edges, labels)


def _checked_edges(edges: Edges, nodes: dict[str, Nodes]) -> Edges:
    edges.check_unused()
    for kind in edges.key[::2]:
        check_name("a node type", kind)
        if kind not in nodes and (alike := [other for other in nodes if other.casefold() == kind.casefold()]):
            raise ValueError(f"the node type {kind!r} is spelled {alike[0]!r} elsewhere")
        nodes.setdefault(kind, Nodes())
    if edges.own_end is None:
        if not (edges.source and edges.destination):
            raise ValueError("a table of edges needs both source and destination: the columns that hold its ids")
    elif bool(edges.source) == bool(edges.destination):
        raise ValueError("give a table, or else one of source and destination: columns of the other end's node table")
    elif nodes[kind := edges.key[::2][edges.own_end]].table is None:
        raise ValueError(f"give a table, either here or in nodes.{kind}")
    return edges


def _checked_labels(labels: Labels, nodes: dict[str, Nodes]) -> Labels:
    labels.check_unused("id")
    if labels.type not in nodes:
        raise ValueError(f"type must be one of {list(nodes)}, got {labels.type!r}")
    if not labels.column:
        raise ValueError("give column: the one that holds the classes")
    if labels.table is None and nodes[labels.type].table is None:
        raise ValueError(f"give a table, either here or in nodes.{labels.type}")
    if labels.table is not None and labels.id is None:
        raise ValueError("give id: the column that names the nodes")
    if not (labels.val > 0 and labels.test >= 0 and labels.val + labels.test < 1):
        got = f"got {labels.val} and {labels.test}"
        raise ValueError(f"val and test must be fractions that sum to less than 1, with val above 0, {got}")
    if labels.split is not None and (labels.val, labels.test) != (Labels.val, Labels.test):
        raise ValueError("give either split, or val and test")
    return labels


def _section[T](kind: type[T], given: Any) -> T:
    if not isinstance(given, dict):
        raise ValueError(f"expected a section of keys, got {type(given).__name__}")
    hints = typing.get_type_hints(kind)
    _check_keys(given, list(hints))
    return kind(**{key: _typed(key, value, hints[key]) for key, value in given.items() if value is not None})


def _check_keys(given: dict[str, Any], known: list[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, 1)
            raise ValueError(f"unknown key {key!r}; " + (f"did you mean {close[0]}?" if close else f"expected {known}"))


def _typed(key: str, value: Any, hint: Any) -> Any:
    """The value, if it fits the field's type. One name may stand for a list of them."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        hint = typing.get_args(hint)[0]
    origin = typing.get_origin(hint) or hint
    if origin is list:
        value = [value] if isinstance(value, str) else value
        if isinstance(value, list | tuple) and all(type(item) in (str, int) for item in value):
            return list(map(str, value))
        expected = "a list of names"
    elif origin is dict:
        if isinstance(value, dict) and all(isinstance(item, str) for item in value.values()):
            return value
        expected = 'like { column = "|" }'
    elif origin is typing.Literal:
        if value in typing.get_args(hint):
            return value
        expected = " or ".join(map(repr, typing.get_args(hint)))
    elif hint is Any or type(value) is hint or (hint is float and type(value) is int):
        return value
    else:
        expected = {str: "text in quotes", bool: "true or false", int: "a whole number", float: "a number"}[hint]
    raise ValueError(f"{key} must be {expected}, got {value!r}")
