"""Tables that open safely in a spreadsheet."""

from pathlib import Path

import pandas as pd

from hetkern.data.files import writing

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# What a spreadsheet would run as a formula: anything that starts like one and is not a plain number.
_FORMULA = r"^(?![+-]?\d+(?:\.\d+)?$)(?=\s*[=+\-@]|[\t\r])"


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in (*_SEPARATORS, ".parquet"):
        raise ValueError(f"a table's name must end in .csv, .tsv or .parquet, got {path}")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Writes it whole or not at all. In .csv and .tsv, text that looks like a formula gets an apostrophe before it."""
    check_table_path(path)
    with writing(path) as file:
        if path.suffix.lower() == ".parquet":
            return table.to_parquet(file, index=False)
        safe = table.apply(lambda column: column if pd.api.types.is_numeric_dtype(column) else _as_text(column))
        safe.columns = pd.Index(_as_text(table.columns.to_series()))
        safe.to_csv(file, sep=_SEPARATORS[path.suffix.lower()], index=False)


def _as_text(values: pd.Series) -> pd.Series:
    return values.astype("string[python]").str.replace(_FORMULA, "'", regex=True)
