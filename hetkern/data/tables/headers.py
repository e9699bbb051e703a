"""Finds a table's header, and in it the columns that a description names."""

import csv
import difflib
import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from hetkern.data.tables.description import Source

DELIMITERS = ",;\t|"
# The header must be among this many lines.
MAX_TITLE_LINES = 50
# What pandas calls an unnamed index in a Parquet file. It holds old row numbers, which may give the label away.
UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class Header(NamedTuple):
    """Of a delimited file."""

    names: list[str]
    delimiter: str
    above: int  # lines before it
    lines: int  # up to the first row of data


def fold(text: str) -> str:
    """The text without what people do not see as a difference: letter case, outer spaces and how letters are coded."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def matches(wanted: str, header: list[str]) -> list[int]:
    """Where a name stands: as it is spelled, or else folded, with `*` for any run of characters."""
    if wanted in header:
        return [i for i, name in enumerate(header) if name == wanted]
    pattern = re.compile(".*".join(map(re.escape, fold(wanted).split("*"))), re.S)
    found = (i for i, name in enumerate(header) if name and pattern.fullmatch(fold(name)))
    return [i for i in found if not UNNAMED_INDEX.fullmatch(header[i])]


def chosen(header: list[str], wanted: list[str]) -> list[int]:
    return sorted({place for name in wanted for place in matches(name, header)})


def no_column(wanted: str, header: list[str]) -> ValueError:
    close = difflib.get_close_matches(wanted, header, 1)
    shown = ", ".join(repr(name[:40]) for name in header[:12]) + (", ..." if len(header) > 12 else "")
    hint = f"did you mean {close[0]!r}?" if close else f"the columns are {shown}"
    return ValueError(f"there is no column {wanted!r}; {hint}")


def find_header(file: Iterable[str], source: Source, required: list[str]) -> Header:
    """The first row that holds the required columns, which also settles the delimiter."""
    csv.field_size_limit(2**31 - 1)
    head = list(itertools.islice(file, MAX_TITLE_LINES))
    misses = []
    for above in (nth for nth, line in enumerate(head) if line.strip()):
        candidates = [_row_at(head, above, delimiter) for delimiter in source.delimiter or DELIMITERS]
        for header in sorted(candidates, key=lambda candidate: -len(candidate.names)):
            if source.header is not None:
                return Header(source.header, header.delimiter, 0, 0)
            absent = [name for name in required if not matches(name, header.names)]
            if not absent:
                return header
            rank = len(absent), -len(header.names) if len(absent) < len(required) else above
            misses.append((rank, absent[0], header.names))
    if not misses:
        raise ValueError("the file is empty")
    raise no_column(*min(misses, key=lambda miss: miss[0])[1:])


def _row_at(lines: list[str], above: int, delimiter: str) -> Header:
    """A name that a spreadsheet wrapped in its cell spans lines. A stray quote in a title must not take in more."""
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        row = next(reader)
    except csv.Error:
        row = next(reader := csv.reader([lines[above]], delimiter=delimiter, skipinitialspace=True))
    names = [" ".join(part.strip() for part in re.split(r"[\r\n]+", cell.strip())) for cell in row]
    return Header(names, delimiter, above, above + reader.line_num)
