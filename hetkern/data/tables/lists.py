"""Columns that hold a list in each cell."""

import ast
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetkern.data.tables.cells import TEXT, as_numpy, as_text

# Lists as pandas, NumPy and JSON write them into a cell. Each quoted item is a Python literal.
_ESCAPE = r"""\\(?:['"\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})"""
_QUOTED = rf"""'(?:[^'\\\r\n]|{_ESCAPE})*'|"(?:[^"\\\r\n]|{_ESCAPE})*\""""
_LISTED_TEXTS = rf"^\[\s*(?:(?:{_QUOTED}),?\s*)+\]$"
_LISTED_NUMBERS = r"^\[(?:[-+\d.,eE\s]|nan)*\]$"


def is_list(column: pa.ChunkedArray) -> bool:
    kinds = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(column.type) for test in kinds)


def flattened(rows: np.ndarray | None, lists: pa.ChunkedArray) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The row of each item, and the items. List i stands in row `rows[i]`, or in row i if `rows` is None."""
    lengths = as_numpy(pc.list_value_length(lists).fill_null(0))
    return (np.arange(len(lists)) if rows is None else rows).repeat(lengths), pc.list_flatten(lists)


def split(column: pa.ChunkedArray, separator: str, literal: bool) -> pa.ChunkedArray:
    """Each cell as a list of texts. Unless `literal`, a list in brackets loses them, and its items their quotes."""
    if literal:
        return pc.split_pattern(as_text(column), separator)
    texts = pc.utf8_trim_whitespace(as_text(column))
    if pc.any(bracketed := pc.starts_with(texts, "[")).as_py():
        if pc.any(pc.match_substring_regex(texts, _LISTED_TEXTS)).as_py():
            return pa.chunked_array([[_items(text, separator) for text in texts.to_pylist()]], pa.large_list(TEXT))
        if separator.strip() in (",", "") and pc.match_substring_regex(texts, _LISTED_NUMBERS).equals(bracketed):
            texts = pc.if_else(bracketed, pc.utf8_trim(texts, "[] \r\n"), texts)
    return pc.split_pattern_regex(texts, r" \s*") if separator == " " else pc.split_pattern(texts, separator)


def _items(text: str, separator: str) -> list[str]:
    if not text.startswith("["):
        return text.split(separator)
    if text != "[]" and not re.match(_LISTED_TEXTS, text):
        raise ValueError(f"its other lists hold only quoted texts, but not {text[:80]!r}")
    return [_unescaped(item) if "\\" in item else item[1:-1] for item in re.findall(_QUOTED, text)]


def _unescaped(quoted: str) -> str:
    # JSON writes a character past U+FFFF as two escapes, which UTF-16 joins.
    return ast.literal_eval(quoted).encode("utf-16", "surrogatepass").decode("utf-16")
