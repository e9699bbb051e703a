"""CSV and TSV files as tables of text. Nothing is retyped here, and every row keeps its line number."""

import csv
import io
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hetkern.data.files import notice, open_bytes
from hetkern.data.tables.description import Source
from hetkern.data.tables.headers import matches, no_column

DELIMITERS = ",;\t|"
# The header must be among this many lines.
MAX_TITLE_LINES = 50


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: int  # up to the first row of data


def read_delimited(path: Path, source: Source, required: list[str]) -> tuple[pa.Table, np.ndarray, str]:
    """The rows, the line on which each starts, and the delimiter."""
    with open_bytes(path) as file:
        data = _utf8(file.read(), source.encoding)
    header = _find_header(data, source, required)
    if header.lines > 1:
        notice("%s: the header is on line %d; what stands above it is not read", path, header.lines)
    rows, lines = _parse_regular(data, header) or _parse_any(data, header)
    blank, repeated = _rows_where(rows, [""] * len(header.names)), _rows_where(rows, header.names)
    if source.header is None and rows.num_columns > 1 and len(repeated):
        notice(
            "%s: %d line(s) repeat the header and are not read, first line %d", path, len(repeated), lines[repeated[0]]
        )
        blank = np.concatenate([blank, repeated])
    if len(blank):
        keep = np.ones(len(lines), bool)
        keep[blank] = False
        rows, lines = rows.filter(keep), lines[keep]
    return rows.rename_columns(header.names), lines, header.delimiter


def _utf8(data: bytes, encoding: str) -> bytes:
    try:
        return data if encoding == "utf-8-sig" and data.isascii() else data.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f'line {line}: the text is not {error.encoding}; save it as UTF-8, or set encoding = "cp1252" or "utf-16"'
        ) from None


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _find_header(data: bytes, source: Source, required: list[str]) -> Header:
    """The first line that holds the required columns, which also settles the delimiter."""
    csv.field_size_limit(2**31 - 1)
    head = [(n, line) for n, line in enumerate(itertools.islice(_lines(data), MAX_TITLE_LINES), 1) if line.strip()]
    if not head:
        raise ValueError("the file is empty")
    best: tuple[tuple[int, int], list[str], list[str]] | None = None
    for number, line in head[: 1 if source.header else None]:
        candidates = [
            Header([cell.strip() for cell in next(csv.reader([line], delimiter=d, skipinitialspace=True))], d, number)
            for d in source.delimiter or DELIMITERS
        ]
        for header in sorted(candidates, key=lambda candidate: -len(candidate.names)):
            if source.header is not None:
                return Header(source.header, header.delimiter, 0)
            absent = [name for name in required if not matches(name, header.names)]
            if not absent:
                return header
            rank = len(absent), -len(header.names) if len(absent) < len(required) else number
            if best is None or rank < best[0]:
                best = rank, absent, header.names
    assert best is not None
    raise no_column(best[1][0], best[2])


def _parse_regular(data: bytes, header: Header) -> tuple[pa.Table, np.ndarray] | None:
    """Parses with Arrow if each line is one whole row. Arrow would let an open quote swallow rows unnoticed."""
    spaced_quote = f'{header.delimiter} "'.encode()
    if not header.delimiter.isascii() or (b'"' in data and (data.count(b'"') % 2 or spaced_quote in data)):
        return None
    names = [str(i) for i in range(len(header.names))]
    try:
        rows = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(skip_rows=header.lines, column_names=names, block_size=1 << 22),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if b'"' in data and header.lines + len(rows) != data.count(b"\n") + (not data.endswith(b"\n")):
        return None
    return rows, np.arange(header.lines + 1, header.lines + 1 + len(rows))


def _parse_any(data: bytes, header: Header) -> tuple[pa.Table, np.ndarray]:
    """Parses cells that span lines, and says where a file is malformed."""
    body = itertools.islice(_lines(data), header.lines, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = len(header.names)
    cells: list[str] = []
    lines, lengths, line = [], [], header.lines + 1
    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) != width and (any(map(str.strip, row[width:])) or any(header.names[len(row) :])):
                    raise _ragged(line, len(row), header)
                cells += row if len(row) == width else (row + [""] * width)[:width]
                lines.append(line)
                lengths.append(len(row))
            line = header.lines + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote in this row is not closed where its cell ends ({error})") from None
    # A delimiter at the end of every row is harmless. In some rows only, it may be one that shifted their cells.
    if len(set(lengths)) > 1 and max(lengths) > width:
        raise _ragged(lines[np.argmax(lengths)], max(lengths), header)
    columns = {str(i): pa.array(cells[i::width], pa.large_string()) for i in range(width)}
    return pa.table(columns), np.array(lines, np.int64)


def _ragged(line: int, cells: int, header: Header) -> ValueError:
    hint = f"; a cell that holds {header.delimiter!r} needs quotes" if cells > len(header.names) else ""
    return ValueError(f"line {line}: the row has {cells} cell(s), but the header has {len(header.names)}{hint}")


def _rows_where(rows: pa.Table, texts: list[str]) -> np.ndarray:
    """The rows whose cells are these texts, where "" stands for any blank."""
    found = None
    for column, text in zip(rows.columns, texts, strict=True):
        cells = column if found is None else column.take(found)
        same = pc.equal(cells, text) if text else pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells))
        hits = np.flatnonzero(same.to_numpy()) if pc.any(same).as_py() else np.empty(0, np.int64)
        found = hits if found is None else found[hits]
        if not len(found):
            break
    assert found is not None
    return found
