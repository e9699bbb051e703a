"""Errors as one line each."""

from collections.abc import Iterator
from contextlib import contextmanager

from hetkern.cli.output import printable

_EXPECTED = (ValueError, TypeError, IndexError, OSError, MemoryError)


def explain_error(error: Exception) -> str | None:
    """The line for an error that the input or the machine caused; None for any other."""
    if not isinstance(error, _EXPECTED) and not is_out_of_memory(error):
        return None
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror and error.filename:
        text = f"{error.filename}: {error.strerror}"
    return printable(" ".join(text.splitlines()))


def is_out_of_memory(error: Exception) -> bool:
    """Torch reports a failed allocation on the CPU as a plain RuntimeError."""
    signs = "out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Adds the options that help to an error of running out of memory."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # Torch goes on for a paragraph about its allocator's settings.
        cause = str(error) if isinstance(error, MemoryError) else ". ".join(str(error).split(". ")[:2])
        raise MemoryError(f"out of memory ({cause or 'an allocation failed'}). {advice}") from error
