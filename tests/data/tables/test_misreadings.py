"""Tables that would give a plausible but wrong graph if they were taken at their word."""

import numpy as np
import pandas as pd
import pytest

from hetkern.data import from_tables
from hetkern.training.matching import why_unmatched
from tests.data.tables.films import FILMS, LIKES, read

FRAME = pd.DataFrame({"id": list("abcd"), "tag": list("ttuu"), "genre": ["x|y", "y", "x", "y"]})
TAGS = {"relation": "film/has/tag", "destination": "tag"}
LABELS = {"type": "film", "column": "genre"}


def with_edges(table):
    return from_tables(edges=[{"relation": "a/r/b", "table": table, "source": "s", "destination": "d"}])


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("way", ["feature", "edge"])
def test_the_label_cannot_come_back_through_another_section(tmp_path, way, copy):
    FRAME.to_csv(first := tmp_path / "films.csv", index=False)
    second = FRAME.rename(columns=str.title) if copy else first
    film, edges = {"table": first, "id": "id", "separators": {"genre": "|"}}, [TAGS]
    labels = LABELS
    if way == "feature":
        film, labels = film | {"categories": "genre"}, LABELS | {"table": second, "id": "id"}
    else:
        edges = [{"relation": "film/in/genre", "table": second, "source": "id", "destination": "genre"}]
    with pytest.raises(ValueError, match="would give the answer away"):
        from_tables(nodes={"film": film}, edges=edges, labels=labels)


def test_another_column_of_the_labels_name_is_an_input_like_any():
    film = {"table": FRAME.assign(genre=list("pqpq")), "id": "id", "categories": "genre"}
    graph = from_tables(nodes={"film": film}, edges=[TAGS], labels=LABELS | {"table": FRAME, "id": "id"})
    assert graph.x["film"].shape[0] == 4 and graph.classes["film"] == ["x", "x|y", "y"]


@pytest.mark.parametrize("ids", [[2**60 + 1, 2**60 + 2, None], np.array([2**24, 2**24 + 1, 0], np.float32)])
def test_ids_that_floats_have_rounded_are_refused(ids):
    with pytest.raises(ValueError, match=r"column 's'.*too large for a float"):
        with_edges(pd.DataFrame({"s": ids, "d": [1, 2, 3]}))


@pytest.mark.parametrize(
    ("user", "said"), [("2.0", "'2.0' is read as another node than '2'"), ("1.23457E+15", "rounded by a spreadsheet")]
)
def test_ids_rewritten_as_numbers_are_reported(tmp_path, caplog, user, said):
    assert user in read(tmp_path, likes=f"{LIKES}{user},Up\n").ids["user"]
    assert said in caplog.text and "line 6, column 'user'" in caplog.text


def test_minus_one_beside_zero_may_mean_no_label(tmp_path):
    films = FILMS.replace("Action", "0").replace("Drama", "1", 1).replace("Drama", "-1")
    with pytest.raises(ValueError, match="is '-1' a class"):
        read(tmp_path, films)
    assert read(tmp_path, films, node={"missing": ["-1"]}).y["film"].tolist() == [0, 1, 0, -1]
    assert len(read(tmp_path, FILMS.replace("Action", "1").replace("Drama", "-1")).classes["film"]) == 2


def test_a_listed_class_that_no_row_has_is_reported(tmp_path, caplog):
    read(tmp_path, labels={"classes": ["Action", "Dramma"]})
    assert "no row has the class 'Dramma'" in caplog.text


def test_a_split_needs_training_rows(tmp_path):
    with pytest.raises(ValueError, match="no row with a class says train"):
        read(tmp_path, FILMS.replace("train", "test"))


def test_each_level_of_an_index_is_a_column():
    graph = with_edges(pd.DataFrame({"s": ["u", "v"], "d": ["w", "w"], "n": 0}).set_index(["s", "d"]))
    assert graph.edges["a", "r", "b"].tolist() == [[0, 1], [0, 0]]


def test_row_numbers_do_not_match_new_rows_with_those_of_training():
    def graph(rows):
        return from_tables(nodes={"film": {"table": rows}}, edges=[TAGS])

    assert graph(FRAME).node_names("film").tolist() == ["0", "1", "2", "3"]
    assert "have no ids" in why_unmatched(graph(FRAME), graph(FRAME.tail(2)), "film")


def test_a_row_of_blanks_does_not_shift_the_nodes_that_go_by_row_number(tmp_path):
    def graph(text, edges):
        (tmp_path / "films.csv").write_text(text)
        return from_tables(nodes={"film": {"table": tmp_path / "films.csv", "text": "tag"}}, edges=[edges])

    cites = {"relation": "film/cites/film", "table": {"s": [0], "d": [1]}, "source": "s", "destination": "d"}
    with pytest.raises(ValueError, match="line 3: is this row of blanks a node"):
        graph('tag\nspy\n""\ncar\n', cites)
    assert graph('tag\nspy\n\ncar\n""\n', cites).num_nodes["film"] == 2
    assert graph('tag\nspy\n""\ncar\n', TAGS).num_nodes["film"] == 2
