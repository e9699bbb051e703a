"""The values in a column, as codes into its distinct texts, so that work on text is done once for each."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hetkern.data.tables.numbering import number_cells

# How programs write a missing value. Each could be a real value too, so none is assumed to be missing.
MISSING_MARKERS = ["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", "-"]
MISSING_MARKERS += ["#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"]
TEXT = pa.large_string()


class Values(NamedTuple):
    """Value i is `texts[codes[i]]` and stands in row `rows[i]`, or in row i if `rows` is None. None is blank."""

    rows: np.ndarray | None
    codes: np.ndarray
    texts: pa.Array
    may_repeat: bool  # whether trimming or composing may have made two texts the same

    def row_numbers(self) -> np.ndarray:
        return np.arange(len(self.codes)) if self.rows is None else self.rows

    def first_row(self, code: int) -> int:
        return int(self.row_numbers()[np.argmax(self.codes == code)])

    def without(self, dropped: np.ndarray) -> "Values":
        """Leaves out the texts that a mask marks."""
        if not dropped.any():
            return self
        keep = ~dropped[self.codes]
        codes = (np.cumsum(~dropped) - 1)[self.codes[keep]]
        return Values(self.row_numbers()[keep], codes, self.texts.filter(~dropped), self.may_repeat)


def as_numpy(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Typed cells as text, and nulls as blanks. Whole floats lose their point: pandas makes them of ids with gaps."""
    if pa.types.is_dictionary(column.type):
        column = pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks], column.type.value_type)
    if isinstance(column.type, pa.BaseExtensionType):  # such as UUIDs and intervals, which Arrow cannot spell
        column = pa.table({"texts": column.to_pandas().astype("string")})["texts"]
    if pa.types.is_nested(column.type):
        raise ValueError(f"expected plain values or lists of them, got {column.type}")
    if pa.types.is_floating(column.type):
        numbers = as_numpy(column).astype(np.float64)
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) <= 2**53)
        integers = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(TEXT)
        return pc.if_else(np.isnan(numbers), pa.scalar("", TEXT), pc.if_else(whole, integers, column.cast(TEXT)))
    return column.cast(TEXT).fill_null("") if column.null_count else column.cast(TEXT)


def check_exact(column: pa.ChunkedArray) -> None:
    """Refuses floats too large to tell whole numbers apart, which as ids would merge nodes."""
    if pa.types.is_floating(column.type):
        numbers = as_numpy(column)
        for number in numbers[np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)][:1]:
            raise ValueError(f"{number} is too large for a float to keep its digits; store the column as text")


def folded(texts: pa.Array) -> pa.Array:
    return pc.utf8_lower(texts)


def is_marker(texts: pa.Array) -> np.ndarray:
    return as_numpy(pc.is_in(folded(texts), pa.array(MISSING_MARKERS, TEXT)))


def distinct(column: pa.ChunkedArray, rows: np.ndarray | None, missing: list[str]) -> Values:
    """The cells that are not blank or missing, without outer spaces. Texts come in the order of their first use."""
    integers = pa.types.is_integer(column.type) and not column.null_count
    codes, texts = number_cells(column if integers else as_text(column))
    raw = texts.cast(TEXT)
    texts = pc.utf8_trim_whitespace(raw)
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = pa.array([unicodedata.normalize("NFC", text.strip("\ufeff\u200b")) for text in texts.to_pylist()], TEXT)
    values = Values(rows, codes, texts, may_repeat=not texts.equals(raw))
    return values.without(as_numpy(pc.is_in(texts, pa.array(["", *missing], TEXT))))
