"""Puts a graph together from the tables that a description names."""

import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from hetkern.data.files import check_bytes, notice, open_text, reading
from hetkern.data.tables import cells
from hetkern.data.tables.description import Description, Edges, Labels, describe
from hetkern.data.tables.features import feature_columns, read_features
from hetkern.data.tables.headers import UNNAMED_INDEX, fold
from hetkern.data.tables.ids import Mention, declared_ids, find, implied_ids
from hetkern.data.tables.labels import Labelled, read_labels
from hetkern.data.tables.numbering import gathered
from hetkern.data.tables.table import Table
from hetkern.graph.hetero import HeteroGraph, Relation
from hetkern.graph.indexing import spans

ENCODERS_VERSION = 2
# The nodes that one end of a relation names: the row of each (None if there is one a row), and the node.
End = tuple[np.ndarray | None, np.ndarray]


def read_toml(path: Path, encoders: dict[str, Any] | None) -> HeteroGraph:
    with reading(path), open_text(path) as file:
        description = describe(tomllib.loads(file.read()))
    return build(description, path.parent, encoders)


def build(description: Description, folder: Path, encoders: dict[str, Any] | None) -> HeteroGraph:
    """The graph, with file names taken from `folder`. With `encoders` nothing is fitted, and labels may be absent."""
    if encoders and (version := encoders.get("version")) not in range(1, ENCODERS_VERSION + 1):
        raise ValueError(f"the encoders have version {version}; this hetkern reads up to {ENCODERS_VERSION}")
    builder = _Builder(description, folder, encoders or None)
    counts = {kind: len(builder.ids[kind]) for kind in description.nodes}
    names = {kind: cells.as_numpy(builder.ids[kind]) for kind in counts}
    edges, labelled = builder.edges(), builder.labels(names)
    x, fitted = builder.features(labelled)
    del builder  # so that the tables are freed before the edges are sorted
    pa.default_memory_pool().release_unused()
    label_encoder = labelled.encoder if labelled else (encoders or {}).get("labels")
    graph = HeteroGraph(
        counts,
        edges,
        x=x,
        y={labelled.encoder["type"]: labelled.y} if labelled else {},
        splits=labelled.splits if labelled else {},
        classes={label_encoder["type"]: label_encoder["classes"]} if label_encoder else {},
        encoders=encoders or {"version": ENCODERS_VERSION, "features": fitted, "labels": label_encoder},
    )
    # Set here, as they are distinct by construction and slow to check. Row numbers are no ids: in another table they
    # stand for other nodes.
    graph.ids = {kind: names[kind] for kind, nodes in description.nodes.items() if nodes.id or nodes.table is None}
    for relation, pairs in edges.items():
        if not pairs.size:
            notice("%s has no edges", "/".join(relation))
        if repeats := pairs.shape[1] - graph.edges[relation].shape[1]:
            notice("%s: %d edge(s) repeat an earlier one, and count once", "/".join(relation), repeats)
    return graph


class _Builder:
    """Opens the tables and numbers the nodes. Its methods then read the edges, the labels and the features."""

    def __init__(self, description: Description, folder: Path, encoders: dict[str, Any] | None) -> None:
        self.description, self.folder, self.encoders = description, folder, encoders
        self.literal = encoders is not None and encoders["version"] == 1  # as those were fitted
        self.tables: dict[str, Table] = {}
        self.ids: dict[str, pa.Array] = {}
        for kind, nodes in description.nodes.items():
            if nodes.table is not None:
                self.tables[kind], self.ids[kind] = declared_ids(self._node_table(kind), kind, nodes)
        self.edge_tables = [self._edge_table(edges) for edges in description.edges]
        self.label_table = self._label_table()
        self.mentions = self._read_mentions()

    def edges(self) -> dict[Relation, np.ndarray]:
        parts: dict[Relation, list[np.ndarray]] = {}
        for edges, table in zip(self.description.edges, self.edge_tables, strict=True):
            src, _, dst = edges.key
            ends = self._end(table, src, edges.source), self._end(table, dst, edges.destination)
            parts.setdefault(edges.key, []).append(_pairs(table, edges, *ends))
        return {key: pairs[0] if len(pairs) == 1 else np.hstack(pairs) for key, pairs in parts.items()}

    def labels(self, names: dict[str, np.ndarray]) -> Labelled | None:
        labels, table = self.description.labels, self.label_table
        given = (self.encoders or {}).get("labels")
        if labels is None or table is None or not table.has(labels.column):
            return None
        if given is not None and given["type"] != labels.type:
            raise ValueError(f"the labels are of type {labels.type!r}, but were fitted for {given['type']!r}")
        if given is None:
            self._check_labels_unused(labels, table)
        nodes = self._end(table, labels.type, [labels.id] if labels.id else [])[1]
        first = np.unique(nodes, return_index=True)[1]
        if labels.id is not None and len(first) < len(nodes):
            row = int(np.setdiff1d(np.arange(len(nodes)), first)[0])
            problem = f"{names[labels.type][nodes[row]]!r} is on {table.place(int(np.argmax(nodes == nodes[row])))} too"
            raise table.error(row, labels.id, f"{problem}; a node has one row, and splits must not overlap")
        labelled = read_labels(table, labels, nodes, names[labels.type], given)
        return labelled if (labelled.y >= 0).any() else None

    def features(self, labelled: Labelled | None) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each type's features and their encoders. Validation and test nodes take no part in fitting."""
        kinds = [kind for kind, table in self.tables.items() if feature_columns(table, self.description.nodes[kind])]
        given = self.encoders and self.encoders["features"]
        if given is not None and set(given) != set(kinds):
            raise ValueError(f"the node types {kinds} have features, but those of {list(given)} were fitted")
        x, fitted = {}, {}
        for kind in kinds:
            table = self.tables[kind]
            fit_on = np.ones(len(table), bool)
            if labelled is not None and labelled.encoder["type"] == kind:
                for _, val, test in labelled.splits.values():
                    fit_on[val] = fit_on[test] = False
            nodes = self.description.nodes[kind]
            x[kind], fitted[kind] = read_features(table, nodes, fit_on, None if given is None else given[kind])
        return x, fitted

    def _own_edges(self, kind: str) -> list[Edges]:
        """The relations that are columns of a type's node table."""
        return [e for e in self.description.edges if e.own_end is not None and e.key[::2][e.own_end] == kind]

    def _is_named_in_a_column(self, kind: str) -> bool:
        labels = self.description.labels
        in_edges = any(
            (e.source and e.key[0] == kind) or (e.destination and e.key[2] == kind) for e in self.description.edges
        )
        return in_edges or (labels is not None and labels.type == kind and labels.id is not None)

    def _label_columns(self, labels: Labels) -> tuple[list[str], list[str]]:
        """Those that a table must have, and those that it may."""
        columns = [labels.column, *([labels.split] if labels.split else [])]
        return ([], columns) if self.encoders else (columns, [])

    def _node_table(self, kind: str) -> Table:
        nodes, labels = self.description.nodes[kind], self.description.labels
        for encoder in self.encoders["features"].get(kind, []) if self.encoders else []:
            if UNNAMED_INDEX.fullmatch(encoder["column"]):  # no pattern finds it, but one may have when it was fitted
                getattr(nodes, encoder["role"]).append(encoder["column"])
        here = labels is not None and labels.type == kind and labels.table is None
        required, optional = self._label_columns(labels) if labels is not None and here else ([], [])
        linked = [name for edges in self._own_edges(kind) for name in edges.source + edges.destination]
        required = [*nodes.id, *nodes.numbers, *nodes.categories, *nodes.text, *linked, *required]
        by_number = not nodes.id and self._is_named_in_a_column(kind)
        table = Table(nodes, self.folder, f"the table of {kind}", required, optional, self.literal, by_number)
        if not self.encoders:
            table.expand(list(nodes.separators))
        return table

    def _edge_table(self, edges: Edges) -> Table:
        if edges.own_end is not None:
            return self.tables[edges.key[::2][edges.own_end]]
        required = [*edges.source, *edges.destination, *edges.separators]
        return Table(edges, self.folder, f"the table of {edges.relation}", required, [], self.literal)

    def _label_table(self) -> Table | None:
        labels = self.description.labels
        if labels is None or labels.id is None:
            return None if labels is None else self.tables[labels.type]
        if self.encoders and isinstance(labels.table, str | Path) and not (self.folder / labels.table).exists():
            return None
        required, optional = self._label_columns(labels)
        table = Table(labels, self.folder, "the table of labels", [labels.id, *required], optional, self.literal)
        table.single_values(table.expand([labels.id])[0])
        return table

    def _read_mentions(self) -> dict[tuple[Table, str, str], End]:
        """The nodes in each (table, column, type) that names some. Types with no table get their ids here."""
        wanted = [
            (table, column, kind)
            for edges, table in zip(self.description.edges, self.edge_tables, strict=True)
            for kind, names in zip(edges.key[::2], (edges.source, edges.destination), strict=True)
            for column in table.expand(names)
        ]
        labels = self.description.labels
        if labels is not None and labels.id is not None and self.label_table is not None:
            wanted.append((self.label_table, self.label_table.expand([labels.id])[0], labels.type))
        # Arrow releases the interpreter lock, so long columns are encoded side by side.
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            read = pool.map(lambda key: Mention(key[0], key[1], key[0].values(key[1])), wanted)
            mentions = dict(zip(wanted, read, strict=True))
            ends = pool.map(lambda kind: self._resolve(kind, mentions), self.description.nodes)
            return {key: end for of_type in ends for key, end in of_type.items()}

    def _resolve(self, kind: str, mentions: dict[tuple[Table, str, str], Mention]) -> dict[tuple[Table, str, str], End]:
        mentions = {key: mention for key, mention in mentions.items() if key[2] == kind}
        ignore_case = self.description.nodes[kind].ignore_case
        if kind in self.tables:
            found = [find(mention, kind, self.ids[kind], ignore_case) for mention in mentions.values()]
        else:
            self.ids[kind], found = implied_ids(list(mentions.values()), kind, ignore_case)
        pairs = zip(mentions.items(), found, strict=True)
        return {key: (mention.values.rows, gathered(nodes, mention.values.codes)) for (key, mention), nodes in pairs}

    def _end(self, table: Table, kind: str, names: list[str]) -> End:
        """The nodes in these columns, by row. With no column, each row's own."""
        ends = [self.mentions[table, column, kind] for column in table.expand(names)]
        if len(ends) < 2:
            return ends[0] if ends else (None, np.arange(len(table)))
        rows = np.concatenate([np.arange(len(table)) if rows is None else rows for rows, _ in ends])
        order = rows.argsort(kind="stable")
        return rows[order], np.concatenate([nodes for _, nodes in ends])[order]

    def _check_labels_unused(self, labels: Labels, table: Table) -> None:
        """Refuses the label's column as an input: in its own table, or copied under its name into another."""
        column, kind, inputs = table.expand([labels.column])[0], labels.type, []
        if (own := self.tables.get(kind)) is not None:
            inputs += [(own, name) for _, name in feature_columns(own, self.description.nodes[kind])]
        for edges, other in zip(self.description.edges, self.edge_tables, strict=True):
            if kind in edges.key[::2] or other.name == table.name:
                inputs += [(other, name) for name in other.expand(edges.source + edges.destination)]
        for other, name in inputs:
            if (other.name, name) == (table.name, column) or (
                fold(name) == fold(column) and _spellings(table, column) <= _spellings(other, name)
            ):
                raise ValueError(
                    f"{other.name}: column {name!r} is the label, so as an input it would give the answer away"
                )


def _spellings(table: Table, column: str) -> set[str]:
    """The words in a column, which are the same however its lists are cut."""
    return set(cells.folded(table.values(column, words=True).texts).to_pylist())


def _pairs(table: Table, edges: Edges, src: End, dst: End) -> np.ndarray:
    """[2, edges]: each source of a row with each of its destinations."""
    if src[0] is None and dst[0] is None:
        return np.stack([src[1], dst[1]], dtype=np.int64)  # torch would widen each end in a copy of its own
    src_rows, dst_rows = (np.arange(len(table)) if rows is None else rows for rows, _ in (src, dst))
    per_src, per_dst = (np.bincount(rows, minlength=len(table)) for rows in (src_rows, dst_rows))
    if blank := np.flatnonzero(per_src * per_dst == 0).tolist():
        notice("%s: %d row(s) give no %s edge, first %s", table.name, len(blank), edges.relation, table.place(blank[0]))
    check_bytes(f"{table.name}: the edges of {edges.relation}", 48 * int(per_src @ per_dst))
    starts = per_dst.cumsum() - per_dst
    at, owner = spans(torch.from_numpy(starts[src_rows]), torch.from_numpy(per_dst[src_rows]))
    return np.stack([src[1][owner.numpy()], dst[1][at.numpy()]])
