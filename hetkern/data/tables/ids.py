"""Numbers the nodes of a type, and finds the nodes that a column names."""

import difflib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetkern.data.files import notice
from hetkern.data.tables import cells
from hetkern.data.tables.cells import Values
from hetkern.data.tables.description import Nodes
from hetkern.data.tables.headers import fold
from hetkern.data.tables.numbering import number_cells
from hetkern.data.tables.table import Table

TOTALS = ("total", "totals", "grand total", "sum")


class Mention(NamedTuple):
    """A column that names nodes."""

    table: Table
    column: str
    values: Values

    def error(self, code: int, problem: str) -> ValueError:
        return self.table.error(self.values.first_row(code), self.column, problem)


def declared_ids(table: Table, kind: str, nodes: Nodes) -> tuple[Table, pa.Array]:
    """A node table with one row for each node, and the nodes' ids. Without an id column they count from 0."""
    if not len(table):
        raise ValueError(f"{table.name}: the table has no rows")
    columns = table.expand(nodes.id)
    if not columns:
        return table, pa.array(np.arange(len(table))).cast(cells.TEXT)
    parts = [values.texts.take(values.codes) for values in map(table.single_values, columns)]
    ids = pc.binary_join_element_wise(*parts, pa.scalar(", ", cells.TEXT))
    if fold(ids[-1].as_py()).rstrip(":") in TOTALS:
        raise table.error(len(ids) - 1, columns[0], "the last row looks like totals; remove it, or move it up if not")
    node, first = _numbered(cells.folded(ids) if nodes.ignore_case else ids)
    if len(first) == len(ids):
        return table, ids
    row = int(np.argmax(first[node] != np.arange(len(ids))))
    problem = f"{kind} {ids[row].as_py()!r} is on {table.place(first[node[row]])} already"
    if nodes.duplicates == "error":
        raise table.error(row, columns[0], f'{problem}; remove the duplicate, or set duplicates = "first"')
    notice(
        "%s: %d row(s) repeat an earlier %s and are not read, first %s",
        table.name,
        len(ids) - len(first),
        kind,
        table.place(row),
    )
    return table.take(first), ids.take(first)


def find(mention: Mention, kind: str, ids: pa.Array, ignore_case: bool | None) -> np.ndarray:
    """The node of each of a column's distinct texts, among the ids of a node table."""
    texts = mention.values.texts
    number, _ = number_cells(pa.chunked_array([ids, texts]))
    found = pa.array(number[len(ids) :], mask=number[len(ids) :] >= len(ids))
    if found.null_count and ignore_case is not False:
        lower = cells.folded(ids)
        # If two ids differ only in case, then case matters in these ids.
        if len(lower.unique()) == len(lower):
            exact, found = found, pc.index_in(cells.folded(texts), lower)
            if not found.null_count and ignore_case is None:
                counts = mention.table.name, mention.column, exact.null_count, kind
                notice("%s: column %r: %d id(s) match a %s only in other letter case", *counts)
    if found.null_count:
        code = pc.index(found.is_null(), True).as_py()
        text = texts[code].as_py()
        others = f" ({found.null_count - 1} more ids are unknown)" if found.null_count > 1 else ""
        raise mention.error(code, f"unknown {kind} {text!r}{others}{_hint(text, ids)}")
    return cells.as_numpy(found)


def implied_ids(mentions: list[Mention], kind: str, ignore_case: bool | None) -> tuple[pa.Array, list[np.ndarray]]:
    """The ids of a type that has no table, in the order of first use, and the node of each column's distinct texts."""
    texts = pa.concat_arrays([pa.array([], cells.TEXT), *(mention.values.texts for mention in mentions)])
    if not len(texts):
        raise ValueError(f"no table or column names any node of type {kind!r}")
    starts = np.cumsum([0, *(len(mention.values.texts) for mention in mentions)])

    def mention_of(at: int) -> tuple[Mention, int]:
        nth = starts.searchsorted(at, "right") - 1
        return mentions[nth], at - starts[nth]

    lower = cells.folded(texts)
    keys = texts if ignore_case is False else lower
    if len(mentions) == 1 and not mentions[0].values.may_repeat and keys.equals(texts):
        node = first = np.arange(len(texts), dtype=np.int32)
    else:
        node, first = _numbered(keys)
    if ignore_case is None and not lower.equals(texts):
        for at in np.flatnonzero(cells.as_numpy(pc.not_equal(texts, texts.take(first[node]))))[:1].tolist():
            mention, code = mention_of(at)
            raise mention.error(
                code,
                f"{kind} {texts[at].as_py()!r} differs from {texts[first[node[at]]].as_py()!r} only in letter case; "
                f"set ignore_case = true (one node) or false (two) in [nodes.{kind}]",
            )
    ids = texts.take(first)
    for at in first[cells.is_marker(ids)]:
        mention, code = mention_of(at)
        if mention.table.source.missing != []:
            text = texts[at].as_py()
            notice("%s", mention.error(code, f"{text!r} is read as a {kind}; if it means none, list it in missing"))
    if rewritten := _rewritten_number(ids):
        mention, code = mention_of(int(first[rewritten[0]]))
        notice("%s", mention.error(code, f"{kind} {rewritten[1]}"))
    return ids, np.split(node, starts[1:-1])


def _rewritten_number(ids: pa.Array) -> tuple[int, str] | None:
    """An id that a program seems to have taken for a number and written another way, and what follows from that."""
    places = np.flatnonzero(cells.as_numpy(pc.or_(pc.ends_with(ids, ".0"), pc.match_substring(ids, "E+"))))
    if not len(places):
        return None
    texts = ids.take(places)
    whole = pc.replace_substring_regex(texts, r"^(\d+)\.0$", r"\1")
    if (at := pc.index(pc.and_(pc.not_equal(whole, texts), pc.is_in(whole, ids)), True).as_py()) >= 0:
        return places[at], f"{texts[at].as_py()!r} is read as another node than {whole[at].as_py()!r}"
    if (at := pc.index(pc.match_substring_regex(texts, r"^\d([.,]\d+)?E\+\d+$"), True).as_py()) >= 0:
        return places[at], f"{texts[at].as_py()!r} looks rounded by a spreadsheet, so it may stand for several"
    return None


def _numbered(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The number of each text, counting distinct ones in order, and where each number first stands."""
    number, _ = number_cells(pa.chunked_array([texts]))
    return number, np.flatnonzero(np.diff(np.maximum.accumulate(number), prepend=-1))


def _hint(text: str, ids: pa.Array) -> str:
    """A likely cause, such as a spreadsheet that turned 007 into 7."""
    if cells.is_marker(pa.array([text], cells.TEXT))[0]:
        return "; if it means none, list it in missing"
    keys = (pc.replace_substring_regex(cells.folded(t), r"^0+|\.0+$", "") for t in (pa.array([text], cells.TEXT), ids))
    key = next(keys)[0]
    close = ids.filter(pc.equal(next(keys), key)).to_pylist()
    close = close or difflib.get_close_matches(text[:100], ids[:10_000].to_pylist(), 1, 0.85)
    return f"; did you mean {close[0]!r}?" if close else ""
