"""What every reader and writer shares: size limits, errors that name the file, and whole-or-nothing writes."""

import contextlib
import csv
import gzip
import io
import logging
import lzma
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from hetkern.graph.memory import host_capacity

# Twice the largest type of MAG240M, the largest public heterogeneous graph.
MAX_FILE_NODES = 2**28
MAX_BYTES = 2**38
# The memory that parsing takes for each byte of text.
PARSING_FACTOR = 4

# Says what a reader left out or merged. With no logging set up, each notice is one line on standard error.
_LOG = logging.getLogger("hetkern.data")
notice = _LOG.warning

_DAMAGE = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)


def check_bytes(what: str, size: int) -> None:
    """Refuses to allocate more than `MAX_BYTES`, or than the machine or its container has.

    Sizes are estimates, so memory that is in use does not count against them.
    """
    limit = min(MAX_BYTES, host_capacity())
    if size > limit:
        raise MemoryError(f"{what} would take {size / 2**30:,.1f} GiB, over the limit of {limit / 2**30:,.1f} GiB")


def check_nodes(kind: str, count: int) -> None:
    if count > MAX_FILE_NODES:
        raise ValueError(f"{kind!r} has {count:,} nodes, over the limit of {MAX_FILE_NODES:,} for a type")


@contextlib.contextmanager
def notices_on_success() -> Iterator[None]:
    """Holds notices back until the work is done, so that an error stands alone."""
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    _LOG.addFilter(hold)
    try:
        yield
    finally:
        _LOG.removeFilter(hold)
    for record in held:
        _LOG.handle(record)


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
    """Puts the name of a file, or of a place in it, before the message of any error that its content causes."""
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{place}: the file is cut short or corrupt ({error})") from None
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(f"{place}: {error}") from None
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError, MemoryError, csv.Error) as error:
        kind = MemoryError if isinstance(error, MemoryError) else ValueError
        raise kind(f"{place}: {error}") from None


def check_members(members: list[zipfile.ZipInfo]) -> None:
    """Refuses members of an archive that cannot be unpacked, or only past the size limit."""
    check_bytes("its unpacked content", sum(member.file_size for member in members))
    if any(member.flag_bits & 1 for member in members):
        raise ValueError("the archive is encrypted")
    # zipfile takes a damaged length on trust, and the entries that it then swallows would just be absent.
    if any(b"PK\x01\x02" in member.comment for member in members):
        raise zipfile.BadZipFile("its list of members is damaged")


def open_text(path: Path, encoding: str = "utf-8-sig") -> TextIO:
    """A text file, unpacked if its name ends in .gz, once it is known to be within the size limit."""
    packed = path.suffix.lower() == ".gz"
    check_bytes("reading it", PARSING_FACTOR * path.stat().st_size)
    if packed:
        # A gzip file states its size only modulo 4 GiB, so count, keeping nothing.
        with gzip.open(path) as file:
            while file.read(1 << 20):
                check_bytes("reading it", PARSING_FACTOR * file.tell())
    return io.TextIOWrapper(gzip.open(path) if packed else path.open("rb"), encoding, newline="")


def parse_lines[T](lines: Iterable[str], parse: Callable[[str], T]) -> Iterator[T]:
    """Parses each line that is not blank, and puts its number before any error."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield parse(line.rstrip("\r\n"))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None


@contextlib.contextmanager
def naming_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """The error of a full disk names no file by itself."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with naming_write_errors(path):
            with partial.open("xb") as file:
                if target.exists():
                    partial.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
