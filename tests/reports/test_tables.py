import csv

import pandas as pd
import pytest

from hetkern.reports.tables import write_table

NAMES = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", " =1", "\t1", "-5", "007", "NA", "a=b"]
TABLE = pd.DataFrame({"=id": NAMES, "score": -1.5})


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path, name, separator):
    write_table(TABLE, tmp_path / name)
    with open(tmp_path / name, newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["'=id", "score"]
    assert rows == [["'" * (nth < 6) + name, "-1.5"] for nth, name in enumerate(NAMES)]


def test_parquet_keeps_names_as_they_are(tmp_path):
    write_table(TABLE, tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["=id"].tolist() == NAMES


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="must end in"):
        write_table(TABLE, tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())
