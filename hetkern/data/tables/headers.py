"""Matches the column names that a description gives with those that a table has."""

import difflib
import re
import unicodedata


def fold(text: str) -> str:
    """The text without what people do not see as a difference: letter case, outer spaces and how letters are coded."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def matches(wanted: str, header: list[str]) -> list[int]:
    """Where a name stands: as it is spelled, or else folded, with `*` for any run of characters."""
    if wanted in header:
        return [i for i, name in enumerate(header) if name == wanted]
    pattern = re.compile(".*".join(map(re.escape, fold(wanted).split("*"))), re.S)
    return [i for i, name in enumerate(header) if name and pattern.fullmatch(fold(name))]


def chosen(header: list[str], wanted: list[str]) -> list[int]:
    return sorted({place for name in wanted for place in matches(name, header)})


def no_column(wanted: str, header: list[str]) -> ValueError:
    close = difflib.get_close_matches(wanted, header, 1)
    shown = ", ".join(repr(name[:40]) for name in header[:12]) + (", ..." if len(header) > 12 else "")
    hint = f"did you mean {close[0]!r}?" if close else f"the columns are {shown}"
    return ValueError(f"there is no column {wanted!r}; {hint}")
