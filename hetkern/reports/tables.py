"""Tables that open safely in a spreadsheet."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hetkern.data.files import writing

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# A spreadsheet would run anything that starts like a formula and is not a plain number.
_FORMULA, _NUMBER = r"^(?:[\s\pZ]*[=+\-@]|[\t\r])", r"^[+-]?\d+(?:\.\d+)?$"
_CELLS_AT_ONCE = 1 << 19


def check_table_path(path: Path, overwrite: bool = True) -> None:
    if path.suffix.lower() not in (*_SEPARATORS, ".parquet"):
        raise ValueError(f"a table's name must end in .csv, .tsv or .parquet, got {path}")
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} exists; choose another --out, or give --overwrite to replace it")


def write_table(table: pd.DataFrame, path: Path, overwrite: bool = True) -> None:
    """Writes it whole or not at all. In .csv and .tsv, text that looks like a formula gets an apostrophe before it."""
    check_table_path(path, overwrite)
    rows = pa.Table.from_pandas(table, preserve_index=False)
    with writing(path) as file:
        if path.suffix.lower() == ".parquet":
            _write_parquet(rows, file)
        else:
            _write_delimited(rows, file, _SEPARATORS[path.suffix.lower()])


def _write_parquet(rows: pa.Table, file: BinaryIO) -> None:
    import pyarrow.parquet

    # Floats seldom repeat, so looking for repeats among them costs most of the time and saves nothing.
    others = [field.name for field in rows.schema if not pa.types.is_floating(field.type)]
    pyarrow.parquet.write_table(rows, file, use_dictionary=others, compression=dict.fromkeys(others, "snappy"))


def _write_delimited(rows: pa.Table, file: BinaryIO, separator: str) -> None:
    def lines(part: pa.Table) -> pa.Buffer:
        texts = {nth: _as_text(column) for nth, column in enumerate(part.columns) if _is_text(column)}
        # Arrow quotes all text or none. A spreadsheet may also split at a semicolon, a comma or a tab.
        quoted = any(pc.any(pc.match_substring_regex(text, r'[",;\t\r\n]')).as_py() for text in texts.values())
        style, sink = "needed" if quoted else "none", pa.BufferOutputStream()
        part = pa.table([texts.get(nth, column) for nth, column in enumerate(part.columns)], part.column_names)
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style=style)
        pyarrow.csv.write_csv(part, sink, options)
        return sink.getvalue()

    file.write(lines(pa.table({name: [name] for name in rows.column_names})))
    step, threads = 1 + _CELLS_AT_ONCE // rows.num_columns, pa.cpu_count()
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(rows), step * threads):
            starts = range(first, min(first + step * threads, len(rows)), step)
            file.writelines(pool.map(lines, (rows.slice(start, step) for start in starts)))


def _is_text(column: pa.ChunkedArray) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _as_text(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    formula = pc.match_substring_regex(texts, _FORMULA)
    if not pc.any(formula).as_py():
        return texts
    formula = pc.and_not(formula, pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)
