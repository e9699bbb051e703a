"""Encoders that a release stored go on giving the graph that they gave then."""

import pandas as pd
import pytest

import hetkern
from hetkern.data import from_tables
from tests.data.support import write_files

TABLE = {"tag": ["['a', 'b']", "['b']"], "size": ["1", "-999.0"], "count": [4, -999]}
VERSION_1 = {
    "version": 1,
    "features": {
        "film": [
            {"role": "numbers", "column": "size", "mean": [-499.0], "spread": None},
            {"role": "numbers", "column": "count", "mean": [4.0], "spread": None},
            {"role": "categories", "column": "tag", "values": ["'b']", "['a'", "['b']"]},
        ]
    },
    "labels": None,
}


def read(encoders=None):
    written = {"table": TABLE, "separators": {"tag": ","}, "missing": [-999]}
    film = written | {"numbers": ["size", "count"], "categories": "tag", "fill": "mean", "scale": False}
    return from_tables(
        nodes={"film": film}, edges=[{"relation": "film/has/tag", "destination": "tag"}], encoders=encoders
    )


def test_version_1_takes_brackets_and_missing_numbers_literally():
    graph = read(VERSION_1)
    assert graph.x["film"].tolist() == [[1, 4, 1, 1, 0], [-999, 4, 0, 0, 1]]
    assert graph.ids["tag"].tolist() == ["['a'", "'b']", "['b']"]
    assert read(read().encoders).ids["tag"].tolist() == ["a", "b"]


def test_equal_encoders_of_another_version_fit_a_saved_graph(tmp_path):
    graph = read()
    graph.save(tmp_path / "graph.npz")
    assert hetkern.load(tmp_path / "graph.npz", graph.encoders | {"version": 1}).x["film"].equal(graph.x["film"])
    with pytest.raises(ValueError, match="fitted to other data"):
        hetkern.load(tmp_path / "graph.npz", VERSION_1)


def test_a_later_version_is_refused():
    with pytest.raises(ValueError, match="version 3; this hetkern reads up to 2"):
        read(VERSION_1 | {"version": 3})


def read_version_1(edges, nodes=None):
    return from_tables(nodes=nodes, edges=[edges], encoders=VERSION_1 | {"features": {}})


def test_version_1_keeps_a_node_that_respells_a_missing_one():
    table = {"s": ["-1.0", "-1"], "d": [1, 2]}
    graph = read_version_1({"relation": "a/r/b", "table": table, "source": "s", "destination": "d", "missing": [-1]})
    assert graph.ids["a"].tolist() == ["-1.0"]


def test_version_1_skips_empty_lines_and_only_exact_copies_of_the_header(tmp_path):
    write_files(tmp_path, {"a.csv": "n\n1\n\n2\n", "r.csv": "s,d\n0,x\ns,d\n", "joined.csv": "s,d\n0,x\nS,D\n"})
    edges = {"relation": "a/r/b", "table": tmp_path / "r.csv", "source": "s", "destination": "d"}
    assert read_version_1(edges, {"a": {"table": tmp_path / "a.csv"}}).num_nodes == {"a": 2, "b": 1}
    assert read_version_1(edges | {"table": tmp_path / "joined.csv"}).ids["b"].tolist() == ["x", "D"]


def test_a_pattern_takes_an_unnamed_index_only_if_it_was_fitted(tmp_path):
    pd.DataFrame({"n": [1, 2, 3]}, [7, 0, 4]).to_parquet(tmp_path / "t.parquet")

    def features(*fitted):
        columns = [{"role": "numbers", "column": name, "mean": [0.0], "spread": None} for name in fitted]
        return from_tables(
            nodes={"a": {"table": tmp_path / "t.parquet", "numbers": "*", "scale": False}},
            edges=[{"relation": "a/r/b", "destination": "n"}],
            encoders=VERSION_1 | {"features": {"a": columns}} if fitted else None,
        ).x["a"]

    assert features().tolist() == features("n").tolist() == [[1], [2], [3]]
    assert features("n", "__index_level_0__").tolist() == [[1, 7], [2, 0], [3, 4]]
