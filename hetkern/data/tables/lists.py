"""Columns that hold a list in each cell."""

import ast
import itertools
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetkern.data.tables.cells import TEXT, as_numpy, as_text

# The items of a list that Python, NumPy or JSON printed. No one library reads all three: `ast` joins NumPy's ['a' 'b'].
_ESCAPE = r"""\\(?:['"\\nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})"""
_JSON_ESCAPE = r"""\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})"""
_QUOTED = rf"""'(?:[^'\\\r\n]|{_ESCAPE})*'|"(?:[^"\\\r\n]|{_ESCAPE})*"|"(?:[^"\\\r\n]|{_JSON_ESCAPE})*\""""
_NULL = "None|null|nan|NaN|<NA>"
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SCALAR = r"np\.\w+\("  # as in np.str_('a')
_ITEM = re.compile(rf"(?:{_SCALAR})?(?:({_QUOTED})|({_NUMBER})|{_NULL})")
_BARE = rf"(?:{_NUMBER}|{_NULL})"
_ANY = rf"(?:{_QUOTED}|{_BARE}|{_SCALAR}(?:{_QUOTED}|{_BARE})\))"
_OPENING, _CLOSING = "[({", "])}"


class UnreadableList(Exception):
    """Holds the row and the text of a cell in brackets that is no printed list."""


def is_list(column: pa.ChunkedArray) -> bool:
    kinds = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(column.type) for test in kinds)


def flattened(rows: np.ndarray | None, lists: pa.ChunkedArray) -> tuple[np.ndarray, pa.ChunkedArray]:
    """The row of each item, and the items. List i stands in row `rows[i]`, or in row i if `rows` is None."""
    lengths = as_numpy(pc.list_value_length(lists).fill_null(0))
    return (np.arange(len(lists)) if rows is None else rows).repeat(lengths), pc.list_flatten(lists)


def any_printed(column: pa.ChunkedArray, separator: str) -> bool:
    texts = pc.utf8_trim_whitespace(as_text(column))
    return bool(_are_lists(texts.filter(_opens_bracket(texts)), _ANY, separator).any())


def split(column: pa.ChunkedArray, separator: str, literal: bool) -> pa.ChunkedArray:
    """Each cell as a list of texts. Unless `literal`, a printed list loses its brackets, and its items their quotes."""
    if literal:
        return pc.split_pattern(as_text(column), separator)
    texts = pc.utf8_trim_whitespace(as_text(column))
    if not (opened := _opens_bracket(texts)).any():
        return _cut(texts, separator)
    numeric = printed = _are_lists(texts, _BARE, separator)
    if (opened & ~numeric).any():
        printed = _are_lists(texts, _ANY, separator)
    if len(rows := np.flatnonzero(opened & ~printed)):
        lists, others = texts.filter(printed), texts.take(rows).to_pylist()
        brackets = tuple(pc.utf8_slice_codeunits(lists, 0, 1).unique().to_pylist())
        # Beside [deleted], [1] is a name too, if the separator would cut no list and none has quotes.
        whole = (printed == numeric).all() and not pc.any(pc.match_substring(lists, separator)).as_py()
        if whole and any(text.startswith(brackets) for text in others):
            printed, brackets = np.zeros_like(printed), ()
        for row, text in zip(rows, others, strict=True):
            # NumPy prints "..." for the middle of a long array.
            if text.startswith(brackets) or ((separator in text or " ... " in text) and _is_wrapped(text)):
                raise UnreadableList(row, text)
    if not printed.any():
        return _cut(texts, separator)
    if (printed == numeric).all() and (separator == "," or (numeric | as_numpy(pc.equal(texts, ""))).all()):
        return _cut(pc.if_else(numeric, _between_commas(texts), texts), ",")
    cells = zip(texts.to_pylist(), printed.tolist(), strict=True)
    return pa.chunked_array(
        [[_items(text) if listed else text.split(separator) for text, listed in cells]], pa.large_list(TEXT)
    )


def _opens_bracket(texts: pa.ChunkedArray) -> np.ndarray:
    return np.logical_or.reduce([as_numpy(pc.starts_with(texts, bracket)) for bracket in _OPENING])


def _cut(texts: pa.ChunkedArray, separator: str) -> pa.ChunkedArray:
    return pc.split_pattern_regex(texts, r" \s*") if separator == " " else pc.split_pattern(texts, separator)


def _are_lists(texts: pa.ChunkedArray, item: str, separator: str) -> np.ndarray:
    """Which cells are printed lists of such items. Tuples and sets count only if commas separate; (5) is neither."""
    commas = rf"(?:{item}\s*,\s*)*(?:{item}\s*)?"
    pattern = rf"\[\s*(?:{commas}|(?:{item}\s+)+{item}\s*)\]"
    if separator.strip() == ",":
        pattern += rf"|\(\s*(?:{item}\s*,\s*{commas})?\)|\{{\s*{commas}\}}|set\(\)"
    return as_numpy(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def _is_wrapped(text: str) -> bool:
    """Whether the bracket that starts a text is closed only at its end."""
    steps = {text[0]: 1, _CLOSING[_OPENING.index(text[0])]: -1}
    *within, end = itertools.accumulate(steps.get(character, 0) for character in text)
    return all(within) and not end


def _between_commas(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Lists of numbers without their brackets, and with a blank for each null."""
    inner = pc.ascii_trim(texts, f"{_OPENING}{_CLOSING}, \t\r\n")
    if not pc.all(has_commas := pc.match_substring(inner, ",")).as_py():
        inner = pc.if_else(has_commas, inner, pc.binary_join(pc.ascii_split_whitespace(inner), pa.scalar(",", TEXT)))
    return pc.replace_substring_regex(inner, f"{_NULL}|set", "")  # the latter is what is left of set()


def _items(text: str) -> list[str]:
    return [bare or (_unescaped(quoted) if "\\" in quoted else quoted[1:-1]) for quoted, bare in _ITEM.findall(text)]


def _unescaped(quoted: str) -> str:
    try:
        return json.loads(quoted, strict=False)
    except ValueError:
        return ast.literal_eval(quoted)
