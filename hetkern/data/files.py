"""What every reader and writer shares: size limits, errors that name the file, and whole-or-nothing writes."""

import contextlib
import lzma
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Twice the largest type of MAG240M, the largest public heterogeneous graph.
MAX_FILE_NODES = 2**28
MAX_BYTES = 2**38

_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)


def check_bytes(what: str, size: int) -> None:
    """Refuses to allocate more than `MAX_BYTES`, or than the machine has."""
    limit = min(MAX_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if size > limit:
        raise MemoryError(f"{what} would take {size / 2**30:,.1f} GiB, over the limit of {limit / 2**30:,.1f} GiB")


def check_nodes(kind: str, count: int) -> None:
    if count > MAX_FILE_NODES:
        raise ValueError(f"{kind!r} has {count:,} nodes, over the limit of {MAX_FILE_NODES:,} for a type")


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
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        kind = MemoryError if isinstance(error, MemoryError) else ValueError
        raise kind(f"{place}: {error}") from None


def open_zip(path: Path) -> zipfile.ZipFile:
    """An archive whose members, unpacked, are within the size limit."""
    archive = zipfile.ZipFile(path)
    try:
        check_bytes("its unpacked content", sum(member.file_size for member in archive.infolist()))
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise ValueError("the archive is encrypted")
    except BaseException:
        archive.close()
        raise
    return archive


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)
