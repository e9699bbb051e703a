import io
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import hetkern
from hetkern.data import from_tables
from tests.data.support import EXAMPLES, named_edges, plain
from tests.data.tables.films import FILMS, LIKES, read, sections

HEADER = FILMS.partition("\n")[0]


def frames():
    films = pd.read_csv(io.StringIO(FILMS), dtype={"film": str}, keep_default_na=False)
    films["cast"] = [cast.split("|") if cast else None for cast in films["cast"]]
    return films.astype({"rating": "category"}), pd.read_csv(io.StringIO(LIKES), keep_default_na=False)


def test_every_field(tmp_path):
    graph = read(tmp_path)
    assert plain(graph)["ids"] == {
        "film": ["007", "7", "NA", "Up"],
        "user": ["1", "2", "10"],
        "actor": ["Ana", "Bo", "Cé"],
    }
    assert named_edges(graph, "user/likes/film") == {("1", "007"), ("2", "7"), ("2", "NA"), ("10", "Up")}
    assert graph.edges["actor", "plays_in", "film"].T.tolist() == [[0, 0], [0, 3], [1, 0], [1, 1], [2, 3]]
    assert graph.y["film"].tolist() == [0, 1, 0, 1] and graph.classes == {"film": ["Action", "Drama"]}
    assert [part.tolist() for part in graph.splits["given"]] == [[0, 1], [2], [3]]
    # Only the two training rows are fitted. The columns: length; pg, r; a, car, chase, spy.
    lengths = (np.array([1234.5, 90, 100.25, 80]) - 662.25) / 572.25
    marks = [[1, 0, 1, 1, 0, 1], [0, 1, 1, 1, 1, 0], [1, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0]]
    np.testing.assert_allclose(graph.x["film"], np.column_stack([lengths, marks]), rtol=1e-6)


@pytest.mark.parametrize("form", ["frame", "indexed frame", "arrow", "parquet"])
def test_typed_tables_equal_text(tmp_path, form):
    films, likes = frames()
    if form == "indexed frame":
        films, likes = films.set_index("film"), likes.astype({"user": float})
    elif form == "arrow":
        films, likes = pa.table(films), likes.to_dict("list")
    elif form == "parquet":
        films.to_parquet(tmp_path / "films.parquet")
        likes.to_parquet(tmp_path / "likes.parquet")
        films, likes = tmp_path / "films.parquet", tmp_path / "likes.parquet"
    assert plain(from_tables(**sections(films, likes))) == plain(read(tmp_path))


def test_faults_in_typed_tables(tmp_path):
    films, likes = frames()
    with pytest.raises(ValueError, match="the table of film: row 2, column 'length': the number is missing or NaN"):
        from_tables(**sections(films.assign(length=[1, np.nan, 2, 3]), likes))
    with pytest.raises(ValueError, match="column 'rating': expected plain values"):
        from_tables(**sections(films.assign(rating=[{"a": 1}] * 4), likes))
    (tmp_path / "films.parquet").write_bytes(films.to_parquet()[:-9])
    with pytest.raises(ValueError, match=r"films\.parquet: "):
        from_tables(**sections(tmp_path / "films.parquet", likes))


def test_vectors_patterns_and_ids_from_two_columns():
    table = {"a": ["x", "x"], "b": [1, 2], "v": [[0.5, 1.0], [2.0, 3.0]], "f1": [True, False], "f2": [4, 5]}
    nodes = {"n": {"table": table, "id": ["a", "b"], "numbers": ["v", "f*"], "scale": False}}
    graph = from_tables(nodes=nodes, edges=[{"relation": "n/r/m", "destination": "a"}])
    assert graph.ids["n"].tolist() == ["x, 1", "x, 2"] and graph.x["n"].tolist() == [[0.5, 1, 1, 4], [2, 3, 0, 5]]


def test_lists_at_both_ends_and_one_relation_from_two_tables():
    edge = {"relation": "s/r/d", "source": "a", "destination": ["b", "c"]}
    first, second = {"a": [[1, 2], [3]], "b": ["x", None], "c": ["y", "x"]}, {"a": [1], "b": ["z"], "c": ["x"]}
    graph = from_tables(edges=[edge | {"table": first}, edge | {"table": second}])
    assert {"".join(pair) for pair in named_edges(graph, "s/r/d")} == {"1x", "1y", "2x", "2y", "3x", "1z"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Up,1,G,x,,Drama,test", "'film': film 'Up' is on line 5 already"),
        (",1,G,x,,Drama,test", "'film': the id is missing"),
        ("Total,1,,,,,", "'film': the last row looks like totals"),
        ("It,1,G,x,BO,Drama,test", "'cast': actor 'BO' differs from 'Bo' only in letter case"),
        ("It,1,G,x,,NA,test", "'genre': is 'NA' a class"),
        ("It,1,G,x,,Drama,later", "'part': expected train, val, test"),
    ],
)
def test_bad_rows_are_placed(tmp_path, row, message):
    with pytest.raises(ValueError, match=rf"films\.csv: line 6, column {message}"):
        read(tmp_path, FILMS + row)


def test_whatever_is_left_out_is_reported(tmp_path, caplog):
    films = FILMS + "Up,1,G,x,,Action,train\nIt,1,G,x,NA,,test\n"
    graph = read(tmp_path, films, LIKES + "1,007\n3,\n", node={"duplicates": "first"})
    assert graph.y["film"].tolist() == [0, 1, 0, 1, -1]
    for expected in [
        "1 row(s) repeat an earlier film and are not read, first line 6",
        "line 7, column 'cast': 'NA' is read as",
        "1 row(s) give no user/likes/film edge, first line 7",
        "1 row(s) have no label and leave their split, first line 7",
        "1 edge(s) repeat an earlier one",
    ]:
        assert expected in caplog.text


def test_an_error_comes_without_notices(tmp_path, caplog):
    with pytest.raises(ValueError, match="unknown film"):
        read(tmp_path, "A title\n" + FILMS, LIKES + "1,It\n")
    assert not caplog.text


@pytest.mark.parametrize(("ignore_case", "ids"), [(True, ["a"]), (False, ["a", "A"])])
def test_letter_case_on_request(ignore_case, ids):
    edges = [{"relation": "s/r/d", "table": {"s": ["a", "A"], "d": [1, 2]}, "source": "s", "destination": "d"}]
    assert from_tables(nodes={"s": {"ignore_case": ignore_case}}, edges=edges).ids["s"].tolist() == ids


def test_case_matters_where_a_node_table_shows_that_it_does(tmp_path):
    with pytest.raises(ValueError, match="unknown film 'uP'"):
        read(tmp_path, FILMS + "UP,1,G,x,,,\n", LIKES + "1,uP\n")


@pytest.mark.parametrize(
    ("keys", "y"),
    [
        ({}, [[1, 1, 0], [0, 1, 1], [-1, -1, -1], [0, 0, 1]]),
        ({"multi_label": False}, [1, 2, -1, 2]),
        ({"multi_label": False, "classes": ["B", "a"]}, [0, 0, -1, -1]),
    ],
)
def test_lists_of_classes(keys, y):
    nodes = {"n": {"table": {"y": ["b|a", "c| b", "", "c"], "k": [1] * 4}, "separators": {"y": "|"}}}
    labels = {"type": "n", "column": "y"} | keys
    assert (
        from_tables(nodes=nodes, edges=[{"relation": "n/r/m", "destination": "k"}], labels=labels).y["n"].tolist() == y
    )


def test_labels_in_a_table_of_their_own(tmp_path):
    table = {"who": [10, 1, 2], "genre": ["10", "2.0", "2"], "part": ["train", "train", "test"]}
    graph = read(tmp_path, labels={"type": "user", "table": table, "id": "who"})
    assert graph.y["user"].tolist() == [0, 0, 1] and graph.classes["user"] == ["2", "10"]
    with pytest.raises(ValueError, match=r"row 3, column 'who': '1' is on row 2 too.*must not overlap"):
        read(tmp_path, labels={"type": "user", "table": table | {"who": [10, 1, 1]}, "id": "who"})


def test_the_label_cannot_be_an_input(tmp_path):
    with pytest.raises(ValueError, match="'genre' is the label"):
        read(tmp_path, node={"categories": ["rating", "GENRE"]})


def test_new_data_is_read_with_the_fitted_encoders(tmp_path):
    old = read(tmp_path)
    encoders = json.loads(json.dumps(old.encoders))
    films = "cast,plot,rating,length,film\nDee,zombie spy,X,662.25,New\nBo,a car chase,R,90,7\n"
    new = read(tmp_path, films, "user,film\n5,New\n", encoders)
    assert new.x["film"][0].tolist() == [0, 0, 0, 0, 0, 0, 1] and torch.equal(new.x["film"][1], old.x["film"][1])
    assert not new.y and new.classes == old.classes and new.encoders == old.encoders
    labelled = read(
        tmp_path, f"{HEADER}\n7,1,R,x,Bo,Drama,test\nIt,1,R,x,Bo,Horror,test\n", "user,film\n5,7\n", encoders
    )
    assert labelled.y["film"].tolist() == [1, -1]
    with pytest.raises(ValueError, match="differ from the fitted ones by 'plot' in text"):
        read(tmp_path, encoders=encoders, node={"text": []})


def test_the_commonest_values_are_kept(tmp_path):
    assert read(tmp_path, node={"max_values": 2}).encoders["features"]["film"][-1]["values"] == ["a", "car"]


def test_the_shop_example():
    graph = hetkern.load(EXAMPLES / "shop" / "shop.toml")
    assert graph.num_nodes == {"product": 180, "customer": 120, "brand": 9}
    assert graph.labelled("product").tolist() == [True] * 168 + [False] * 12


def test_the_movie_example(data_dir, tmp_path):
    table = shutil.copy(data_dir / "tables" / "movie_metadata.csv", tmp_path)
    graph = hetkern.load(shutil.copy(EXAMPLES / "movies.toml", tmp_path))
    movies = pd.read_csv(table, dtype=str, keep_default_na=False).map(str.strip).drop_duplicates("movie_title")
    assert graph.ids["movie"].tolist() == movies["movie_title"].tolist()
    cast = movies.melt("movie_title", [f"actor_{i}_name" for i in (1, 2, 3)]).query("value != ''")
    assert named_edges(graph, "movie/stars/actor") == set(zip(cast["movie_title"], cast["value"], strict=True))
    classes = graph.classes["movie"]
    firsts = [next((classes.index(g) for g in genres.split("|") if g in classes), -1) for genres in movies["genres"]]
    assert graph.y["movie"].tolist() == firsts and graph.x["movie"].is_sparse_csr


def test_ids_of_one_column_that_differ_only_by_spaces_are_one_node():
    table = {"user": ["a", "a ", "b"], "item": ["x", "y", "y"]}
    edges = [{"relation": "user/likes/item", "table": table, "source": "user", "destination": "item"}]
    graph = hetkern.data.from_tables(edges=edges)
    assert graph.edges["user", "likes", "item"].tolist() == [[0, 0, 1], [0, 1, 1]]
