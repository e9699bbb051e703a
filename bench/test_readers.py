"""Each reader, against the library that parses the same files and does nothing more."""

from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import hetkern
from bench.support import data_path
from hetkern.data import synthetic

HOST = torch.device("cpu")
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
    race(contenders, faster={"pandas.read_csv": 1 / 3}, device=HOST)
    table.unlink()


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_node_table(race, tmp_path, suffix):
    rng, count = np.random.default_rng(0), 500_000
    words = np.array([f"word{nth}" for nth in range(20_000)], object)
    columns = {f"n{nth}": rng.normal(size=count).round(4) for nth in range(8)}
    columns |= {"id": [f"P{nth}" for nth in range(count)], "title": list(map(" ".join, rng.choice(words, (count, 6))))}
    columns |= {"kind": rng.choice(words[:30], count), "brand": rng.choice(words, count)}
    columns["class"] = rng.choice(words[:9], count)
    path, frame = tmp_path / f"products{suffix}", pd.DataFrame(columns)
    frame.to_csv(path, index=False) if suffix == ".csv" else frame.to_parquet(path)
    sections = {
        "nodes": {"product": {"table": path, "id": "id", "numbers": "n*", "categories": "kind", "text": "title"}},
        "edges": [{"relation": "product/made_by/brand", "destination": "brand"}],
        "labels": {"type": "product", "column": "class"},
    }

    def encode_with_scikit_learn():
        steps = (StandardScaler(), list(columns)[:8]), (OneHotEncoder(), ["kind"]), (CountVectorizer(), "title")
        rows = pd.read_csv(path) if suffix == ".csv" else pd.read_parquet(path)
        return make_column_transformer(*steps).fit_transform(rows)

    contenders = {
        "from_tables": partial(hetkern.data.from_tables, **sections),
        "pandas, then scikit-learn": encode_with_scikit_learn,
    }
    race(contenders, faster={"pandas, then scikit-learn": 1}, device=HOST)


def test_an_ogb_folder(race, tmp_path):
    graph = synthetic.mag_like(0.05)
    files = {
        "raw/num-node-dict": [list(graph.num_nodes), list(graph.num_nodes.values())],
        "raw/triplet-type-list": list(graph.edges),
        "raw/node-feat/paper/node-feat": graph.x["paper"].numpy().round(6),
        "raw/node-label/paper/node-label": graph.y["paper"].numpy(),
    }
    for relation, edges in graph.edges.items():
        folder = f"raw/relations/{'___'.join(relation)}"
        files |= {f"{folder}/edge": edges.T.numpy(), f"{folder}/num-edge-list": [edges.shape[1]]}
    for name, nodes in zip(["train", "valid", "test"], next(iter(graph.splits.values())), strict=True):
        files[f"split/time/paper/{name}"] = nodes.numpy()
    paths = [tmp_path / f"{name}.csv.gz" for name in files]
    for path, rows in zip(paths, files.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_csv(path, header=False, index=False, compression={"method": "gzip", "compresslevel": 4})
    contenders = {
        "hetkern.load": partial(hetkern.load, tmp_path),
        "pandas.read_csv": lambda: [pd.read_csv(path, header=None) for path in paths],
    }
    race(contenders, faster={"pandas.read_csv": 1}, device=HOST)


@pytest.mark.parametrize("name", ["hgb-imdb/IMDB.zip", "hgb-aminer/AMiner.zip", "hetgnn-academic"])
def test_a_published_data_set(race, name):
    race({"hetkern.load": partial(hetkern.load, data_path(name))}, device=HOST)


def test_saving_a_compressed_npz_file(race, tmp_path):
    graph, path = synthetic.mag_like(0.05), tmp_path / "graph.npz"
    graph.save(path)
    contenders = {"save": partial(graph.save, path), "numpy": partial(np.savez_compressed, path, **np.load(path))}
    race(contenders, faster={"numpy": 1}, device=HOST)


def test_an_npz_file(race, tmp_path):
    path = tmp_path / "graph.npz"
    synthetic.mag_like(0.1).save(path, compress=False)
    contenders = {
        "hetkern.load": partial(hetkern.load, path),
        "hetkern.load, mapped": partial(hetkern.load, path, mmap=True),
        "numpy.load, unchecked": lambda: dict(np.load(path)),
    }
    race(contenders, device=HOST)
