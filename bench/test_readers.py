"""Loading a table of 10 million edges, against pandas parsing it, and against pandas numbering its ids too."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
import torch

import hetkern

EDGES, USERS, ITEMS = 10_000_000, 1_000_000, 200_000
DESCRIPTION = """
[[edges]]
relation = "user/likes/item"
table = "likes.csv"
source = "user"
destination = "item"
"""


@pytest.mark.parametrize("ids", ["integer", "text"])
def test_ten_million_edges(race, tmp_path, ids):
    rng = np.random.default_rng(0)
    columns = {"user": rng.integers(USERS, size=EDGES), "item": rng.integers(ITEMS, size=EDGES)}
    if ids == "text":
        columns = {name: pc.utf8_replace_slice(pa.array(c).cast("string"), 0, 0, name) for name, c in columns.items()}
    table, description = tmp_path / "likes.csv", tmp_path / "likes.toml"
    pyarrow.csv.write_csv(pa.table(columns), table, pyarrow.csv.WriteOptions(quoting_style="none"))
    description.write_text(DESCRIPTION)
    contenders = {
        "hetkern.load": lambda: hetkern.load(description),
        "pandas.read_csv": lambda: pd.read_csv(table),
        "read_csv, then factorize": lambda: [pd.factorize(column) for _, column in pd.read_csv(table).items()],
    }
    race(contenders, faster={"pandas.read_csv": 1 / 3}, device=torch.device("cpu"))
    table.unlink()
