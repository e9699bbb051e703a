"""Columns of numbers, written with a decimal point or a decimal comma."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetkern.data.tables import cells
from hetkern.data.tables.table import Table


def read_numbers(table: Table, names: list[str], allow_gaps: bool) -> list[np.ndarray]:
    """float64 [rows, width] for each column, with NaN in the gaps. Only a column of lists is wider than 1."""
    items = {name: table.items(name) for name in names}
    texts = {name: _cleaned(table, name, column) for name, (_, column) in items.items() if _is_written(column)}
    printed = set(filter(table.holds_printed_lists, texts))
    decimal = table.source.decimal or _decimal_mark(table, {n: t for n, t in texts.items() if n not in printed}, items)
    matrices = []
    for name, (rows, column) in items.items():
        if name in texts:
            values = _parsed(table, name, rows, texts.pop(name), "." if name in printed else decimal)
        else:
            values = cells.as_numpy(column.cast(pa.float64(), safe=False))
        if (marks := _missing_numbers(table, decimal)) and (not table.literal or pa.types.is_integer(column.type)):
            values = np.where(np.isin(values, marks), np.nan, values)
        for at in np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)[:1].tolist():
            raise table.error(_row(rows, at), name, f"{column[at].as_py()!r} is too large for a float32 feature")
        matrix = values[:, None] if rows is None else _as_matrix(table, name, rows, values)
        if not allow_gaps:
            for row in np.flatnonzero(np.isnan(matrix).any(1))[:1].tolist():
                raise table.error(row, name, 'the number is missing or NaN; mend it, or set fill = "mean"')
        matrices.append(matrix)
    return matrices


def _row(rows: np.ndarray | None, item: int) -> int:
    return item if rows is None else rows[item]


def _is_written(column: pa.ChunkedArray) -> bool:
    typed = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return not any(test(column.type) for test in typed)


def _missing_numbers(table: Table, decimal: str) -> list[float]:
    """The numbers that `missing` lists. They count however a cell spells them: -999 is -999.0 too."""
    listed = [text for text in table.source.missing or [] if re.fullmatch(rf"-?\d+([{decimal}]\d+)?", text)]
    return [float(text.replace(",", ".")) for text in listed]


def _cleaned(table: Table, name: str, column: pa.ChunkedArray) -> pa.Array:
    """Text without outer spaces, and null where the cell says that there is no number."""
    with table.reading(name):
        texts = pc.utf8_trim_whitespace(cells.as_text(column)).combine_chunks()
    gaps = cells.is_marker(texts) | cells.as_numpy(pc.is_in(texts, pa.array(["", *(table.source.missing or [])])))
    return pc.if_else(gaps, pa.scalar(None, cells.TEXT), pc.replace_substring(texts, "\N{MINUS SIGN}", "-"))


def _group_marks(decimal: str) -> str:
    """What may stand between thousands."""
    return rf"[{',' if decimal == '.' else '.'} '\x{{a0}}\x{{202f}}\x{{2019}}]"


def _first_misfit(texts: pa.Array, decimal: str) -> int | None:
    whole = rf"(\d+|[1-9]\d{{0,2}}({_group_marks(decimal)}\d{{3}})+)"
    fits = pc.match_substring_regex(texts, rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$")
    at = pc.index(fits, False).as_py()
    return None if at < 0 else at


def _parsed(table: Table, name: str, rows: np.ndarray | None, texts: pa.Array, decimal: str) -> np.ndarray:
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.as_numpy(texts.cast(pa.float64()))
    if (at := _first_misfit(texts, decimal)) is not None:
        problem = f"{texts[at].as_py()!r} is not a number with {decimal!r} as its decimal mark"
        raise table.error(_row(rows, at), name, problem)
    plain = pc.replace_substring(pc.replace_substring_regex(texts, _group_marks(decimal), ""), ",", ".")
    return cells.as_numpy(plain.cast(pa.float64()))


def _decimal_mark(
    table: Table, texts: dict[str, pa.Array], items: dict[str, tuple[np.ndarray | None, pa.ChunkedArray]]
) -> str:
    """The one mark that the table's numbers allow. Only numbers like 1,234 and 1.234 allow both."""
    doubtful = None
    for name, column in texts.items():
        marked = pc.match_substring_regex(column, "[.,]").fill_null(False)
        either = pc.match_substring_regex(column, r"^[-+]?[1-9]\d{0,2}[.,]\d{3}([eE][-+]?\d+)?$")
        if (at := pc.index(pc.and_not(marked, either), True).as_py()) >= 0:
            return "," if _first_misfit(column[at : at + 1], ",") is None else "."
        # A point alone is taken as decimal, unless semicolons suggest a country where it groups thousands.
        suspect = marked if table.delimiter == ";" else pc.match_substring(column, ",")
        if doubtful is None and (at := pc.index(suspect, True).as_py()) >= 0:
            problem = f'the mark in {column[at].as_py()!r} may be decimal or group thousands; set decimal = "." or ","'
            doubtful = table.error(_row(items[name][0], at), name, problem)
    if doubtful:
        raise doubtful
    return "."


def _as_matrix(table: Table, name: str, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Lists of one length as rows. A row with no number at all is a row of gaps."""
    lengths = np.bincount(rows, minlength=len(table))
    filled = np.bincount(rows[~np.isnan(values)], minlength=len(table)) > 0
    width = int(lengths[filled][0]) if filled.any() else 1
    for row in np.flatnonzero(filled & (lengths != width))[:1].tolist():
        raise table.error(row, name, f"the list has {lengths[row]} numbers, but the first has {width}")
    matrix = np.full((len(table), width), np.nan)
    matrix[filled] = values[filled[rows]].reshape(-1, width)
    return matrix
