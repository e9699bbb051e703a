"""CSV and TSV files as columns of text. Every row keeps its line number."""

import csv
import io
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hetkern.data.files import notice, open_bytes
from hetkern.data.tables import cells
from hetkern.data.tables.description import Source
from hetkern.data.tables.headers import chosen, matches, no_column

DELIMITERS = ",;\t|"
# The header must be among this many lines.
MAX_TITLE_LINES = 50
BLOCK_BYTES = 1 << 20


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: int  # up to the first row of data


class Block(NamedTuple):
    """The wanted columns of some rows."""

    columns: dict[int, pa.ChunkedArray]
    lines: np.ndarray | None  # where each row starts, counted from the block's first line; None for one on each
    repeats: int  # of the header, which files joined end to end have
    length: int  # in lines


def read_delimited(
    path: Path, source: Source, required: list[str], optional: list[str]
) -> tuple[Header, dict[int, pa.ChunkedArray], np.ndarray | range]:
    """The header, the wanted columns by their place in it, and the line on which each row starts."""
    with open_bytes(path) as file:
        data = _utf8(file.read(), source.encoding)
    header = _find_header(data, source, required or optional)
    wanted = chosen(header.names, required + optional)
    if header.lines > 1:
        notice("%s: the header is on line %d; what stands above it is not read", path, header.lines)
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        regular = list(pool.map(lambda part: _parse_regular(part, header, wanted), _parts(data, header)))
    blocks = [block for block in regular if block is not None]
    if not blocks or len(blocks) < len(regular):
        blocks = [_parse_any(data, header, wanted)]
    if repeats := sum(block.repeats for block in blocks):
        notice("%s: %d line(s) repeat the header and are not read", path, repeats)
    columns = {}
    for i in wanted:
        parts = [block.columns[i] for block in blocks]
        kind = parts[0].type if len({part.type for part in parts}) == 1 else cells.TEXT
        columns[i] = pa.chunked_array([chunk for part in parts for chunk in part.cast(kind).chunks], kind)
    if all(block.lines is None for block in blocks):
        return header, columns, range(header.lines + 1, header.lines + 1 + sum(block.length for block in blocks))
    starts = itertools.accumulate((block.length for block in blocks), initial=header.lines + 1)
    lines = (np.arange(block.length) if block.lines is None else block.lines for block in blocks)
    return header, columns, np.concatenate([part + start for part, start in zip(lines, starts, strict=False)])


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


def _parts(data: bytes, header: Header) -> Iterator[memoryview]:
    """What follows the header, in runs of whole lines that fit the processor's cache."""
    start = len("".join(itertools.islice(_lines(data), header.lines)).encode())
    while start < len(data):
        end = data.find(b"\n", start + BLOCK_BYTES) + 1 or len(data)
        yield memoryview(data)[start:end]
        start = end


def _parse_regular(part: memoryview, header: Header, wanted: list[int]) -> Block | None:
    """Parses with Arrow if each line is one whole row. Arrow would let an open quote swallow rows unnoticed."""
    data = bytes(part)
    quoted = b'"' in data
    if quoted and (data.count(b'"') % 2 or f'{header.delimiter} "'.encode() in data):
        return None
    if not quoted and _may_be_integers(data, header, wanted) and (rows := _arrow(data, header, wanted, pa.int32())):
        return Block(dict(zip(wanted, rows.columns, strict=True)), None, 0, len(rows))
    rows = _arrow(data, header, list(range(len(header.names))), cells.TEXT)
    if rows is None or (quoted and len(rows) != data.count(b"\n") + (not data.endswith(b"\n"))):
        return None
    return _block(rows, None, len(rows), header, wanted)


def _may_be_integers(data: bytes, header: Header, wanted: list[int]) -> bool:
    """Whether the wanted cells start as digits, and no cell has a leading zero, which an integer would lose."""
    first = data[: data.find(b"\n")].strip().split(header.delimiter.encode())
    if not all(i < len(first) and first[i].isdigit() for i in wanted) or b"-" in data:
        return False
    codes = np.frombuffer(b"\n" + data, np.uint8)
    inside = (codes >= ord(".")) & (codes != ord(header.delimiter))
    return not ((codes[1:-1] == ord("0")) & ~inside[:-2] & inside[2:]).any()


def _arrow(data: bytes, header: Header, columns: list[int], kind: pa.DataType) -> pa.Table | None:
    names, included = [str(i) for i in range(len(header.names))], [str(i) for i in columns]
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(data) + 1, 2**30)),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(included, kind), include_columns=included, null_values=[], check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None


def _block(rows: pa.Table, lines: np.ndarray | None, length: int, header: Header, wanted: list[int]) -> Block:
    """Leaves out blank rows, and those that repeat the header."""
    blank = _rows_where(rows, [""] * rows.num_columns)
    repeats = _rows_where(rows, header.names) if rows.num_columns > 1 else blank[:0]
    if len(blank) or len(repeats):
        keep = np.ones(len(rows), bool)
        keep[blank] = keep[repeats] = False
        rows, lines = rows.filter(keep), np.flatnonzero(keep) if lines is None else lines[keep]
    return Block({i: rows.column(i) for i in wanted}, lines, len(repeats), length)


def _parse_any(data: bytes, header: Header, wanted: list[int]) -> Block:
    """Parses cells that span lines, and says where a file is malformed."""
    body = itertools.islice(_lines(data), header.lines, None)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = len(header.names)
    flat: list[str] = []
    lines, lengths, line = [], [], header.lines + 1
    try:
        for row in reader:
            if "".join(row).strip():
                if len(row) != width and (any(map(str.strip, row[width:])) or any(header.names[len(row) :])):
                    raise _ragged(line, len(row), header)
                flat += row if len(row) == width else (row + [""] * width)[:width]
                lines.append(line)
                lengths.append(len(row))
            line = header.lines + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote in this row is not closed where its cell ends ({error})") from None
    # A delimiter at the end of every row is harmless. In some rows only, it may be one that shifted their cells.
    if len(set(lengths)) > 1 and max(lengths) > width:
        raise _ragged(lines[np.argmax(lengths)], max(lengths), header)
    columns = {str(i): pa.array(flat[i::width], cells.TEXT) for i in range(width)}
    return _block(pa.table(columns), np.array(lines, np.int64) - header.lines - 1, reader.line_num, header, wanted)


def _ragged(line: int, count: int, header: Header) -> ValueError:
    hint = f"; a cell that holds {header.delimiter!r} needs quotes" if count > len(header.names) else ""
    return ValueError(f"line {line}: the row has {count} cell(s), but the header has {len(header.names)}{hint}")


def _rows_where(rows: pa.Table, texts: list[str]) -> np.ndarray:
    """The rows whose cells are these texts, where "" stands for any blank."""
    found = None
    for column, text in zip(rows.columns, texts, strict=True):
        left = column if found is None else column.take(found)
        same = pc.equal(left, text) if text else pc.or_(pc.equal(left, ""), pc.utf8_is_space(left))
        hits = np.flatnonzero(same.to_numpy()) if pc.any(same).as_py() else np.empty(0, np.int64)
        found = hits if found is None else found[hits]
        if not len(found):
            break
    assert found is not None
    return found
