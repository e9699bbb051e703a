"""One table, whether from a file or a data frame, that can say where each of its rows came from."""

import contextlib
import copy
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetkern.data.files import check_bytes, reading
from hetkern.data.tables import cells, lists
from hetkern.data.tables.cells import Values
from hetkern.data.tables.delimited import read_delimited
from hetkern.data.tables.description import Source
from hetkern.data.tables.headers import chosen, fold, matches, no_column


class Table:
    """The wanted columns of a source. `title` names a data frame in messages; a file goes by its path.

    If `literal`, it is read as for encoders of version 1: a list's brackets and quotes are part of its items, and
    `missing` and a repeated header count only as they are spelled.
    """

    def __init__(
        self,
        source: Source,
        folder: Path,
        title: str,
        required: list[str],
        optional: list[str],
        literal: bool,
        by_number: bool = False,
    ) -> None:
        self.source, self.literal, self.unit, self.delimiter = source, literal, "row", ""
        self.missing = (source.missing or []) if literal else _respelled(source.missing or [])
        path = folder / source.table if isinstance(source.table, str | os.PathLike) else None
        self.name = str(path or title)
        wanted = required + optional
        lines: np.ndarray | range | None = None
        with reading(self.name):
            if path is None:
                self.rows = _from_frame(source.table, wanted)
            elif path.suffix.lower() in (".parquet", ".pq"):
                self.rows = _from_parquet(path, wanted)
                # The other columns are read only to tell an empty row from one that lacks its id.
                if getattr(source, "id", None) and _null_rows(self.rows).any():
                    kept = np.flatnonzero(~_null_rows(_from_parquet(path, [*wanted, "*"])))
                    self.rows, lines = self.rows.take(kept), kept + 1
            elif path.suffix.lower() in (".xlsx", ".xls", ".ods"):
                raise ValueError("workbooks are not read; save the sheet as CSV")
            elif path.suffix.lower() in (".zip", ".bz2", ".xz", ".zst"):
                raise ValueError("of packed files, only .gz is read; unpack it first")
            else:
                header, columns, lines = read_delimited(path, source, required, optional, by_number, literal)
                self.rows = _with_blanks(header.names, columns, len(lines))
                self.unit, self.delimiter = "line", header.delimiter
        self.lines = range(1, len(self.rows) + 1) if lines is None else lines
        for name in required:
            self.expand([name])

    def __len__(self) -> int:
        return len(self.rows)

    def has(self, name: str) -> bool:
        return bool(matches(name, self.rows.column_names))

    def expand(self, names: list[str]) -> list[str]:
        """The table's own name of each column that these names or patterns match."""
        header, found = self.rows.column_names, []
        for name in names:
            places = matches(name, header)
            if not places:
                raise ValueError(f"{self.name}: {no_column(name, header)}")
            if any(header.count(header[i]) > 1 for i in places) or (len(places) > 1 and "*" not in name):
                raise ValueError(f"{self.name}: more than one column is called {name!r}")
            found += [header[i] for i in places]
        return list(dict.fromkeys(found))

    def place(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def error(self, row: int, column: str, problem: str) -> ValueError:
        return ValueError(f"{self.name}: {self.place(row)}, column {column!r}: {problem}")

    @contextlib.contextmanager
    def reading(self, column: str) -> Iterator[None]:
        """Names the column in any error that its content causes, and the row if that is known."""
        try:
            with reading(f"{self.name}: column {column!r}"):
                yield
        except lists.UnreadableList as error:
            row, text = error.args
            problem = f"a list in brackets must hold only numbers and quoted texts, got {text[:80]!r}"
            raise self.error(row, column, problem) from None

    def take(self, rows: np.ndarray) -> "Table":
        taken = copy.copy(self)
        taken.rows, taken.lines = self.rows.take(rows), np.asarray(self.lines)[rows]
        return taken

    def separator(self, name: str) -> str | None:
        return next((mark for key, mark in self.source.separators.items() if matches(key, [name])), None)

    def holds_lists(self, name: str) -> bool:
        return lists.is_list(self.rows[name]) or self.separator(name) is not None

    def holds_printed_lists(self, name: str) -> bool:
        """Whether a program printed lists into the cells. It writes a decimal point, whatever the table's mark."""
        column, separator = self.rows[name], self.separator(name)
        return not (self.literal or separator is None or lists.is_list(column)) and lists.any_printed(column, separator)

    def items(self, name: str, words: bool = False) -> tuple[np.ndarray | None, pa.ChunkedArray]:
        """The items of a column of lists, or its words, and the row of each. Any other column is returned whole."""
        rows, column = None, self.rows[name]
        with self.reading(name):
            if lists.is_list(column):
                rows, column = lists.flattened(rows, column)
            elif (separator := self.separator(name)) is not None:
                rows, column = lists.flattened(rows, lists.split(column, separator, self.literal))
            if words:
                values = cells.distinct(column, rows, self.missing)
                texts = pa.chunked_array([values.texts.take(values.codes)])
                rows, column = lists.flattened(values.rows, pc.split_pattern_regex(texts, r"[^\pL\pN\pM]+"))
        return rows, column

    def values(self, name: str, words: bool = False) -> Values:
        rows, column = self.items(name, words)
        with self.reading(name):
            cells.check_exact(column)
            return cells.distinct(column, rows, [] if words else self.missing)

    def single_values(self, name: str) -> Values:
        """A column that must hold one value in every row."""
        if self.holds_lists(name):
            raise ValueError(f"{self.name}: column {name!r} must hold one value in each row, not a list")
        values = self.values(name)
        if values.rows is not None:
            raise self.error(np.setdiff1d(np.arange(len(self)), values.rows)[0], name, "the id is missing")
        return values


def _respelled(missing: list[str]) -> list[str]:
    """Adds the other spellings of whole numbers. One gap in a column makes pandas write its -1 as -1.0."""
    wholes = [match[1] for text in missing if (match := re.fullmatch(r"(-?\d+)([.,]0)?", text))]
    return missing + [whole + fraction for whole in wholes for fraction in ("", ".0", ",0")]


def _with_blanks(header: list[str], columns: dict[int, Any], count: int) -> pa.Table:
    """Columns that are not wanted keep their names, for messages, and cost nothing."""
    blank = pa.nulls(count)
    return pa.table([columns.get(i, blank) for i in range(len(header))], names=[name.strip() for name in header])


def _null_rows(rows: pa.Table) -> np.ndarray:
    if not all(column.null_count for column in rows.columns):
        return np.zeros(len(rows), bool)
    return cells.as_numpy(functools.reduce(pc.and_, map(pc.is_null, rows.columns)))


def _from_parquet(path: Path, wanted: list[str]) -> pa.Table:
    import pyarrow.parquet

    with path.open("rb") as file:
        parquet = pyarrow.parquet.ParquetFile(file)
        header, about = parquet.schema_arrow.names, parquet.metadata
        names = [header[i] for i in chosen(header, wanted)]
        groups = (about.row_group(i) for i in range(about.num_row_groups))
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        read = [c for c in chunks if any(f"{c.path_in_schema}.".startswith(f"{name}.") for name in names)]
        size = sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in read)
        check_bytes("its columns", size + 8 * about.num_rows)
        rows = parquet.read(names)
    columns = {header.index(name): column for name, column in zip(rows.column_names, rows.columns, strict=True)}
    # pandas keeps an index of evenly spaced integers, such as the ids 1 to n, in the metadata alone. It is
    # read only where it is named: a pattern would make a feature of the row numbers.
    absent = [name for name in wanted if "*" not in name and not matches(name, header)]
    for index in (rows.schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["name"] is not None and chosen([str(index["name"])], absent):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == about.num_rows:
                columns[len(header)] = pa.array(np.arange(ids.start, ids.stop, ids.step))
                header.append(str(index["name"]))
    return _with_blanks(header, columns, about.num_rows)


def _from_frame(frame: Any, wanted: list[str]) -> pa.Table:
    if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
        if hasattr(frame, "iloc") or not (isinstance(frame, dict) or hasattr(frame, "__arrow_c_stream__")):
            raise ValueError(f"table must be a path, a data frame or a dict of columns, got {type(frame).__name__}")
        return pa.table(frame)
    taken = [fold(str(name)) for name in frame.columns]
    if levels := [name for name in frame.index.names if name is not None and fold(str(name)) not in taken]:
        frame = frame.reset_index(levels)
    header, columns = [str(name) for name in frame.columns], {}
    for i in chosen(header, wanted):
        with reading(f"column {header[i]!r}"):
            columns[i] = pa.array(frame.iloc[:, i], from_pandas=True)
    return _with_blanks(header, columns, len(frame))
