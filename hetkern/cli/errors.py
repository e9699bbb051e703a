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
    """Whether an allocation failed, which torch reports as a RuntimeError. A refusal beforehand has its own advice."""
    signs = "out of memory", "can't allocate memory", "bad_alloc", "ALLOC_FAILED", "Unable to allocate"
    text = str(error) or (signs[0] if isinstance(error, MemoryError) else "")
    return isinstance(error, MemoryError | RuntimeError) and any(sign in text for sign in signs)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Adds the options that help to an error of running out of memory."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # Torch goes on for a paragraph about its allocator's settings.
        cause = ". ".join(str(error).split(". ")[:2])
        raise MemoryError(f"out of memory ({cause or 'an allocation failed'}). {advice}") from error
