"""CSV and TSV files as columns of text. Every row keeps its line number."""

import csv
import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hetkern.data.files import notice, open_text
from hetkern.data.tables import cells
from hetkern.data.tables.description import Source
from hetkern.data.tables.headers import Header, chosen, find_header

BLOCK_BYTES = 1 << 20
# What may stand around a name. Behind a byte-order mark, its quotes are not taken as such.
_PADDING = ' \t\r\n\xa0\ufeff"'


class Block(NamedTuple):
    """The wanted columns of some rows."""

    columns: dict[int, pa.ChunkedArray]
    lines: np.ndarray | None  # where each row starts, counted from the block's first line; None for one on each
    repeats: int  # of the header, which files joined end to end have
    length: int  # in lines


class _HeaderOrData(Exception):
    """Holds the number of a row that may be either, as A,B may under the header a,b."""


def read_delimited(
    path: Path, source: Source, required: list[str], optional: list[str], by_number: bool, literal: bool
) -> tuple[Header, dict[int, pa.ChunkedArray], np.ndarray | range]:
    """The header, the wanted columns by their place in it, and the line on which each row starts.

    Where other columns name the rows `by_number`, leaving out a row of blank cells could shift them, so one is refused.
    If `literal`, it is left out all the same, and only an exact copy of the header counts as a repeat.
    """
    by_number = by_number and not literal
    with open_text(path, source.encoding) as file:
        try:
            header = find_header(file, source, required or optional)
            wanted = chosen(header.names, required + optional)
            blocks = _regular_blocks(_below(header, file), header, wanted, literal)
            if not blocks or (by_number and any(block.lines is not None for block in blocks)):
                blocks = [_parse_any(_below(header, file), header, wanted, by_number, literal)]
        except UnicodeDecodeError as error:
            problem = f'the text is not {error.encoding}; save it as UTF-8, or set encoding = "cp1252" or "utf-16"'
            raise ValueError(f"line {_first_undecodable_line(file)}: {problem}") from None
    if header.above:
        notice("%s: the header is on line %d; what stands above it is not read", path, header.above + 1)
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


def _first_undecodable_line(file: TextIO) -> int:
    """Decodes the file in one piece, since a stream's error tells only the place within its last chunk."""
    file.buffer.seek(0)
    try:
        file.buffer.read().decode(file.encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(file.encoding, "replace")
        return before.count("\n") + before.count("\r") - before.count("\r\n") + 1
    return 1


def _below(header: Header, file: TextIO) -> TextIO:
    file.seek(0)
    for _ in range(header.lines):
        file.readline()
    return file


def _regular_blocks(body: TextIO, header: Header, wanted: list[int], literal: bool) -> list[Block]:
    """Parses runs of whole lines that fit the processor's cache. There are no blocks if a run is not regular."""
    runs, turn = enumerate(iter(lambda: body.read(BLOCK_BYTES) + body.readline(), "")), threading.Lock()
    blocks: dict[int, Block] = {}
    irregular = threading.Event()

    # Each thread reads its own next run. `pool.map` over the runs would hold the whole file in memory.
    def work(_: int) -> None:
        while not irregular.is_set():
            with turn:
                nth, text = next(runs, (0, ""))
            if not text:
                return
            if (block := _parse_regular(text.encode(), header, wanted, literal)) is None:
                irregular.set()
            else:
                blocks[nth] = block

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(work, range(pa.cpu_count())))
    return [] if irregular.is_set() else [blocks[nth] for nth in sorted(blocks)]


def _parse_regular(data: bytes, header: Header, wanted: list[int], literal: bool) -> Block | None:
    """Parses with Arrow if each line is one whole row. Arrow would let an open quote swallow rows unnoticed."""
    quoted = b'"' in data
    if quoted and (data.count(b'"') % 2 or f'{header.delimiter} "'.encode() in data):
        return None
    if not quoted and _may_be_integers(data, header, wanted) and (rows := _arrow(data, header, wanted, pa.int32())):
        return Block(dict(zip(wanted, rows.columns, strict=True)), None, 0, len(rows))
    rows = _arrow(data, header, list(range(len(header.names))), cells.TEXT)
    if rows is None or (quoted and len(rows) != data.count(b"\n") + (not data.endswith(b"\n"))):
        return None
    try:
        return _block(rows, None, len(rows), header, wanted, literal)
    except _HeaderOrData:
        return None


def _may_be_integers(data: bytes, header: Header, wanted: list[int]) -> bool:
    """Whether the wanted cells start as digits, and no cell has a leading zero, which an integer would lose."""
    first = data[: data.find(b"\n")].strip().split(header.delimiter.encode())
    if not (wanted and all(i < len(first) and first[i].isdigit() for i in wanted)) or b"-" in data:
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


def _block(
    rows: pa.Table, lines: np.ndarray | None, length: int, header: Header, wanted: list[int], literal: bool
) -> Block:
    """Leaves out blank rows, and those that repeat the header."""
    blank = _rows_where(rows, [""] * rows.num_columns, pc.equal)
    spells = pc.equal if literal else functools.partial(_spells, may_wrap=lines is not None)
    repeats = _rows_where(rows, header.names, spells) if rows.num_columns > 1 else blank[:0]
    if len(repeats) and not literal:
        same = _rows_where(rows.take(repeats), header.names, functools.partial(spells, any_case=False))
        if len(doubtful := np.delete(repeats, same)):
            raise _HeaderOrData(doubtful[0])
    if len(blank) or len(repeats):
        keep = np.ones(len(rows), bool)
        keep[blank] = keep[repeats] = False
        rows, lines = rows.filter(keep), np.flatnonzero(keep) if lines is None else lines[keep]
    return Block({i: rows.column(i) for i in wanted}, lines, len(repeats), length)


def _parse_any(body: TextIO, header: Header, wanted: list[int], by_number: bool, literal: bool) -> Block:
    """Parses cells that span lines, and says where a file is malformed."""
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = len(header.names)
    flat: list[str] = []
    lines, lengths, line, blank = [], [], header.lines + 1, 0
    try:
        for row in reader:
            if "".join(row).strip():
                if blank and by_number:
                    raise ValueError(f"line {blank}: is this row of blanks a node? Remove it, or give the table an id")
                if len(row) != width and (any(map(str.strip, row[width:])) or any(header.names[len(row) :])):
                    raise _ragged(line, len(row), header)
                flat += row if len(row) == width else (row + [""] * width)[:width]
                lines.append(line)
                lengths.append(len(row))
            elif row or width == 1:
                blank = line
            line = header.lines + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: a quote in this row is not closed where its cell ends ({error})") from None
    # A delimiter at the end of every row is harmless. In some rows only, it may be one that shifted their cells.
    if len(set(lengths)) > 1 and max(lengths) > width:
        raise _ragged(lines[np.argmax(lengths)], max(lengths), header)
    columns = {str(i): pa.array(flat[i::width], cells.TEXT) for i in range(width)}
    starts = np.array(lines, np.int64) - header.lines - 1
    try:
        return _block(pa.table(columns), starts, reader.line_num, header, wanted, literal)
    except _HeaderOrData as row:
        problem = "the row is the header in other letter case; remove it or, if it holds data, rename the columns"
        raise ValueError(f"line {lines[row.args[0]]}: {problem}") from None


def _ragged(line: int, count: int, header: Header) -> ValueError:
    hint = f"; a cell that holds {header.delimiter!r} needs quotes" if count > len(header.names) else ""
    return ValueError(f"line {line}: the row has {count} cell(s), but the header has {len(header.names)}{hint}")


def _spells(column: pa.ChunkedArray, name: str, may_wrap: bool, any_case: bool = True) -> pa.ChunkedArray:
    """Which cells are this name, padded or not."""
    if may_wrap:
        column = pc.replace_substring_regex(column, r"\s*[\r\n]\s*", " ")
    # Every row comes through here, and the kernels that work on bytes are three times as fast.
    trim, lower = (pc.ascii_trim, pc.ascii_lower) if name.isascii() else (pc.utf8_trim, pc.utf8_lower)
    sides = [trim(texts, _PADDING) for texts in (column, pa.scalar(name, cells.TEXT))]
    return pc.equal(*(map(lower, sides) if any_case else sides))


def _rows_where(rows: pa.Table, texts: list[str], equal: Callable[..., pa.ChunkedArray]) -> np.ndarray:
    """The rows whose cells `equal` these texts, where "" stands for any blank."""
    found = None
    for column, text in zip(rows.columns, texts, strict=True):
        left = column if found is None else column.take(found)
        same = equal(left, text) if text else pc.or_(pc.equal(left, ""), pc.utf8_is_space(left))
        hits = np.flatnonzero(same.to_numpy()) if pc.any(same).as_py() else np.empty(0, np.int64)
        found = hits if found is None else found[hits]
        if not len(found):
            break
    assert found is not None
    return found
