"""The values in a column, as codes into its distinct texts, so that work on text is done once for each."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# How programs write a missing value. Each could be a real value too, so none is assumed to be missing.
MISSING_MARKERS = ["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-"]
TEXT = pa.large_string()


class Values(NamedTuple):
    """Value i is `texts[codes[i]]` and stands in row `rows[i]`, or in row i if `rows` is None. None is blank."""

    rows: np.ndarray | None
    codes: np.ndarray
    texts: pa.Array

    def row_numbers(self) -> np.ndarray:
        return np.arange(len(self.codes)) if self.rows is None else self.rows

    def first_row(self, code: int) -> int:
        return int(self.row_numbers()[np.argmax(self.codes == code)])

    def without(self, dropped: np.ndarray) -> "Values":
        """Leaves out the texts that a mask marks."""
        if not dropped.any():
            return self
        keep = ~dropped[self.codes]
        return Values(
            self.row_numbers()[keep], (np.cumsum(~dropped) - 1)[self.codes[keep]], self.texts.filter(~dropped)
        )


def as_numpy(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def is_list(column: pa.ChunkedArray) -> bool:
    kinds = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(column.type) for test in kinds)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Typed cells as text, and nulls as blanks. Whole floats lose their point: pandas makes them of ids with gaps."""
    if pa.types.is_floating(column.type):
        numbers = as_numpy(column).astype(np.float64)
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) <= 2**53)
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(TEXT)
        return pc.if_else(np.isnan(numbers), pa.scalar("", TEXT), pc.if_else(whole, integers, column.cast(TEXT)))
    return column.cast(TEXT).fill_null("")


def folded(texts: pa.Array) -> pa.Array:
    return pc.utf8_lower(texts)


def is_marker(texts: pa.Array) -> np.ndarray:
    return as_numpy(pc.is_in(folded(texts), pa.array(MISSING_MARKERS, TEXT)))


def distinct(column: pa.ChunkedArray, rows: np.ndarray | None, missing: list[str]) -> Values:
    """The cells that are not blank or missing, without outer spaces. Texts come in the order of their first use."""
    codes, texts = encoded(column)
    texts = pc.utf8_trim_whitespace(texts)
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = pa.array([unicodedata.normalize("NFC", text.strip("\ufeff\u200b")) for text in texts.to_pylist()], TEXT)
    return Values(rows, codes, texts).without(as_numpy(pc.is_in(texts, pa.array(["", *missing], TEXT))))


def encoded(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Codes that number the distinct cells in the order of their first use, and the text of each."""
    column = _as_integers(column) if column.type == TEXT else column
    if pa.types.is_integer(column.type) and not column.null_count and 0 < len(column) < 2**31:
        numbers = as_numpy(column)
        count, top = len(numbers), int(numbers.max())
        # Small integers index an array, which is several times as fast as hashing them.
        if numbers.min() >= 0 and top <= 4 * count:
            table = np.full(top + 1, count, np.int32)
            np.minimum.at(table, numbers, np.arange(count, dtype=np.int32))
            used = numbers[np.sort(table[table < count])]
            table[used] = np.arange(len(used))
            return gathered(table, numbers), pa.array(used).cast(TEXT)
    whole = pa.types.is_integer(column.type) and not column.null_count
    result = (column if whole else as_text(column)).dictionary_encode().combine_chunks()
    return as_numpy(result.indices), result.dictionary.cast(TEXT)


def _as_integers(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """As int32 if every text is the plain spelling of one, as 7 is and 007 is not, so that nothing is lost."""
    if not pc.all(pc.ascii_is_decimal(texts)).as_py():
        return texts
    if not pc.all(pc.equal(texts.filter(pc.starts_with(texts, "0")), "0"), min_count=0).as_py():
        return texts
    try:
        return texts.cast(pa.int32())
    except pa.ArrowInvalid:
        return texts


def gathered(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`values[places]`, without the int64 copy that numpy makes of int32 places."""
    return places if np.array_equal(values, np.arange(len(values))) else as_numpy(pc.take(values, places))
