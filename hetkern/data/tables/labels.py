"""Classes and a split from the columns of a table."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from hetkern.data.files import notice
from hetkern.data.labelling import divide, hold_out, multi_label_rows
from hetkern.data.tables import cells
from hetkern.data.tables.cells import Values
from hetkern.data.tables.description import Labels
from hetkern.data.tables.headers import fold
from hetkern.data.tables.table import Table

PARTS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}


class Labelled(NamedTuple):
    y: np.ndarray
    splits: dict[str, list[np.ndarray]]
    encoder: dict[str, Any]


def read_labels(
    table: Table, labels: Labels, nodes: np.ndarray, ids: np.ndarray, given: dict[str, Any] | None
) -> Labelled:
    """The labels of the nodes called `ids`, from a table whose rows are the nodes `nodes`."""
    column = table.expand([labels.column])[0]
    values = table.values(column)
    multi_label = table.holds_lists(column) if labels.multi_label is None else labels.multi_label
    encoder = given or {
        "type": labels.type,
        "classes": _classes(table, column, values, labels),
        "multi_label": multi_label,
    }
    y = _encoded(table, values, nodes, len(ids), encoder)
    has_label = (y if y.ndim == 1 else y[:, 0]) >= 0
    if not has_label.any():
        if given is None:
            raise ValueError(f"{table.name}: no row has a class in column {column!r}")
        return Labelled(y, {}, encoder)
    if labels.split is None:
        chosen = np.flatnonzero(has_label)
        part = divide(ids[chosen], y[chosen], [labels.val, labels.test], labels.seed)
        return Labelled(y, {"random": [chosen[part == i] for i in range(3)]}, encoder)
    if not table.has(labels.split):
        return Labelled(y, {}, encoder)
    train, val, test = _given_split(table, table.expand([labels.split])[0], nodes, has_label)
    if not len(train) and given is None:
        raise ValueError(f"{table.name}: no row with a class says train in column {labels.split!r}")
    if not len(val) and given is None:
        train, val = hold_out(table.name, train, y, ids, labels.seed)
    return Labelled(y, {"given": [train, val, test]}, encoder)


def _key(text: str) -> str:
    """What the spellings of a class share. A program that saves labels with gaps may write class 1 as 1.0."""
    whole, _, fraction = text.partition(".")
    return whole if whole.lstrip("-").isdecimal() and fraction == "0" else fold(text).removesuffix(".")


def _classes(table: Table, column: str, values: Values, labels: Labels) -> list[str]:
    """Those that the description lists, or else all in the column, each in its commonest spelling."""
    texts = values.texts.to_pylist()
    if labels.classes is not None:
        if len(set(map(_key, labels.classes))) < len(labels.classes):
            raise ValueError(f"labels: classes lists a class twice: {labels.classes}")
        used = set(map(_key, texts))
        for name in [name for name in labels.classes if _key(name) not in used][:1]:
            notice("%s: column %r: no row has the class %r", table.name, column, name)
        return labels.classes
    if table.source.missing != []:
        keys = np.array([_key(text) for text in texts], object)
        # Beside classes that count from 0, -1 is the usual mark of no label. Beside 1 alone it is a class.
        doubtful = cells.is_marker(values.texts) | ((keys == "-1") & ("0" in keys))
        for code in np.flatnonzero(doubtful)[:1].tolist():
            keep = "List the classes" if table.source.missing else "Set missing = []"
            problem = f"is {texts[code]!r} a class? {keep} if so, or list it in missing if it means none"
            raise table.error(values.first_row(code), column, problem)
    uses: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(values.codes).tolist(), strict=True):
        uses[text] += count
    spelling = {
        _key(text): text for text in sorted(uses, key=lambda text: (uses[text], -len(text), text.istitle(), text))
    }
    if merged := [text for text in uses if spelling[_key(text)] != text]:
        notice("%s: column %r: %r is read as the class %r", table.name, column, merged[0], spelling[_key(merged[0])])
    return [spelling[key] for key in sorted(spelling, key=lambda key: (len(key) if key.isdecimal() else 99, key))]


def _encoded(table: Table, values: Values, nodes: np.ndarray, count: int, encoder: dict[str, Any]) -> np.ndarray:
    number = {_key(name): i for i, name in enumerate(encoder["classes"])}
    classes = np.array([number.get(_key(text), -1) for text in values.texts.to_pylist()], np.int64)[values.codes]
    rows, known = values.row_numbers(), classes >= 0
    unknown = np.unique(rows[~known])
    if len(left := unknown[~np.isin(unknown, rows[known])]):
        notice(
            "%s: %d row(s) have none of the classes and get no label, first %s",
            table.name,
            len(left),
            table.place(left[0]),
        )
    labelled, classes = nodes[rows[known]], classes[known]
    if encoder["multi_label"]:
        return multi_label_rows(count, len(number), labelled, classes)
    y = np.full(count, -1)
    labelled, first = np.unique(labelled, return_index=True)
    y[labelled] = classes[first]
    return y


def _given_split(table: Table, column: str, nodes: np.ndarray, has_label: np.ndarray) -> list[np.ndarray]:
    values = table.values(column)
    texts = values.texts.to_pylist()
    for code, text in enumerate(texts):
        if fold(text) not in PARTS:
            raise table.error(values.first_row(code), column, f"expected train, val, test or a blank, got {text!r}")
    rows = values.row_numbers()
    for row in rows[1:][np.diff(rows) == 0][:1]:
        raise table.error(row, column, "the node is in two splits, and splits must not overlap")
    part, chosen = np.array([PARTS[fold(text)] for text in texts], np.int64)[values.codes], nodes[rows]
    if len(left := rows[~has_label[chosen]]):
        notice(
            "%s: %d row(s) have no label and leave their split, first %s", table.name, len(left), table.place(left[0])
        )
    return [np.sort(chosen[(part == i) & has_label[chosen]]) for i in range(3)]
