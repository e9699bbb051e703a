"""Tables that would give a plausible but wrong graph if they were taken at their word."""

import json
import uuid

import numpy as np
import pandas as pd
import pytest

from hetkern.data import from_tables
from hetkern.training.matching import why_unmatched
from tests.data.support import plain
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
    for text in 'tag\nspy\n""\ncar\n', "tag\nspy\n\ncar\n", "tag\n1\n\n2\n":
        with pytest.raises(ValueError, match="line 3: is this row of blanks a node"):
            graph(text, cites)
    for text in 'tag\nspy\ncar\n\n""\n\n', "tag,n\nspy,1\n\ncar,2\n":
        assert graph(text, cites).num_nodes["film"] == 2
    assert graph('tag\nspy\n""\ncar\n', TAGS).num_nodes["film"] == 2


@pytest.mark.parametrize("write", [repr, json.dumps, lambda tags: str(np.array(tags))])
def test_lists_that_a_program_wrote_into_cells(tmp_path, write):
    tags = [["a, b", "O'Neil", 'say "é"'], [], ["O'Neil", "\U0001f600", "back\\slash"]]
    pd.DataFrame({"tag": map(write, tags)}).to_csv(tmp_path / "films.csv")
    written = from_tables(nodes={"film": {"table": tmp_path / "films.csv", "separators": {"tag": ","}}}, edges=[TAGS])
    assert plain(written) == plain(from_tables(nodes={"film": {"table": {"tag": tags}}}, edges=[TAGS]))


def tags(cells, separator=","):
    film = {"table": {"tag": cells}, "separators": {"tag": separator}}
    return from_tables(nodes={"film": film}, edges=[TAGS]).ids["tag"].tolist()


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["[ 1 20\n  3]", "[3]", "4,1"], ",", "1 20 3 4"),
        (["[1, 2]", "[2, None]", "[null, NaN]", ""], ",", "1 2"),
        (["[1, 2]", "[3]"], "|", "1 2 3"),
        (["[1, None]", "2|3"], "|", "1 2 3"),
        (["('A', 'B')", "('C',)", "()", "{'D'}", "set()"], ",", "A B C D"),
        (["(1, 2)", "(3,)", "set()"], ",", "1 2 3"),
        (["[np.str_('x'), np.int64(7), np.float64(nan)]", "['None', nan]"], ",", "x 7 None"),
        ([r'["a\/b", "caf\u00E9"]', r"""["it's\x41"]"""], ",", "a/b café it'sA"),
        (["[deleted]", "[1]", "[1],[2]"], ",", "[deleted] [1] [2]"),
        (["(none)", "[1 2]"], ",", "(none) 1 2"),
        (["(500)Days,Up(2009)", "(5)"], ",", "(500)Days Up(2009) (5)"),
        (["(1,2)|(3,4)", "(5,6)", "[a,b]"], "|", "(1,2) (3,4) (5,6) [a,b]"),
    ],
)
def test_printed_lists_are_read_and_other_brackets_stay(cells, separator, expected):
    assert tags(cells, separator) == expected.split()


@pytest.mark.parametrize(
    "cells",
    [["x", "[x, y]"], ["x", "{x,y}"], ["x", "[[1, 2], [3]]"], ["x", "[0 1 ... 8 9]"], ["['a']", "['b', 'cut sh"]],
)
def test_a_list_that_cannot_be_read_is_placed(cells):
    with pytest.raises(ValueError, match=r"^the table of film: row 2, column 'tag': a list in brackets must hold"):
        tags(cells)


@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize("sizes", [np.array([[120, 200], [640, 480]]), [[1.125, 2.375], [1.625, 3.875]]])
def test_the_numbers_of_a_printed_list_have_no_marks_between_thousands(tmp_path, sizes, decimal):
    frame = pd.DataFrame({"price": [1.5, 2.5], "size": list(sizes), "tag": "t"})
    frame.to_csv(tmp_path / "films.csv", sep=";", decimal=",")
    film = {"table": tmp_path / "films.csv", "numbers": ["price", "size"], "separators": {"size": ","}}
    graph = from_tables(nodes={"film": film | {"decimal": decimal, "scale": False}}, edges=[TAGS])
    assert graph.x["film"].tolist() == [[1.5, *sizes[0]], [2.5, *sizes[1]]]


@pytest.mark.parametrize("sizes", [[1.0, -999.0, 3.0], [1, -999, 3], ["1", "-999.0", "3"], ["1,0", "-999,00", "3"]])
def test_a_missing_number_counts_however_it_is_stored(sizes):
    film = {"table": {"size": sizes, "tag": [1] * 3}, "numbers": "size", "missing": [-999], "fill": "mean"}
    assert from_tables(nodes={"film": film | {"scale": False}}, edges=[TAGS]).x["film"].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize(("old", "new"), [(["1", "2"], ["2.0", ""]), (["1.0", "2.0"], ["2", ""])])
def test_a_gap_in_new_data_does_not_hide_its_categories(old, new):
    def graph(sizes, encoders=None):
        film = {"table": {"size": sizes, "tag": [1, 1]}, "categories": "size"}
        return from_tables(nodes={"film": film}, edges=[TAGS], encoders=encoders)

    assert graph(new, graph(old).encoders).x["film"].tolist() == [[0, 1], [0, 0]]


def test_a_spreadsheets_error_is_no_class(tmp_path):
    with pytest.raises(ValueError, match="is '#REF!' a class"):
        read(tmp_path, FILMS.replace("Drama,test", "#REF!,test"))


@pytest.mark.parametrize(
    "ids", [[uuid.UUID(int=1), uuid.UUID(int=2)], pd.cut([1, 5], [0, 2, 9]), pd.period_range("2020", periods=2)]
)
def test_ids_of_pandas_own_types_are_spelt_as_pandas_prints_them(ids):
    assert with_edges(pd.DataFrame({"s": ids, "d": 1})).ids["a"].tolist() == [str(own) for own in ids]


def test_a_parquet_files_index_of_consecutive_ids(tmp_path):
    pd.DataFrame({"d": list("xyz")}, pd.RangeIndex(5, 8, name="s")).to_parquet(tmp_path / "t.parquet")
    assert with_edges(tmp_path / "t.parquet").ids["a"].tolist() == ["5", "6", "7"]


def test_a_pattern_makes_no_feature_of_a_parquet_files_row_numbers(tmp_path):
    frame = pd.DataFrame({"n_1": [1.0, 5.0, 2.0], "tag": list("ttu")}).rename_axis("n_row")
    frame.to_parquet(tmp_path / "t.parquet")
    graph = from_tables(nodes={"film": {"table": tmp_path / "t.parquet", "numbers": "n_*"}}, edges=[TAGS])
    assert graph.x["film"].shape == (3, 1)


@pytest.mark.parametrize(("table", "message"), [("t.csv.zip", "unpack it first"), (FRAME["id"], "got Series")])
def test_what_is_no_table_is_named(table, message):
    with pytest.raises(ValueError, match=message):
        with_edges(table)


@pytest.mark.parametrize(("missing", "cell"), [(-1, "-1.0"), (-1, "-1,0"), ("-1.0", "-1")])
def test_a_missing_integer_counts_where_pandas_gave_it_a_fraction(missing, cell):
    table = dict.fromkeys(["genre", "tag", "size"], ("1.0", cell, "", "0.0"))
    film = {"table": table, "categories": "size", "missing": [missing]}
    graph = from_tables(nodes={"film": film}, edges=[TAGS], labels=LABELS)
    assert graph.y["film"].tolist() == [1, -1, -1, 0] and graph.ids["tag"].tolist() == ["1.0", "0.0"]
    assert not graph.x["film"][1].any()


@pytest.mark.parametrize("marker", ["#REF!", "N/A", "na"])
def test_listing_one_marker_does_not_make_classes_of_the_others(caplog, marker):
    def classes(missing, **labels):
        film = {"table": {"genre": ["A", marker, "B"], "tag": ["t", "t", marker]}, "missing": missing}
        return from_tables(nodes={"film": film}, edges=[TAGS], labels=LABELS | labels).classes["film"]

    with pytest.raises(ValueError, match=f"row 2, column 'genre': is '{marker}' a class. List the classes"):
        classes(["NA"])
    assert marker in classes([]) and "is read as a tag" not in caplog.text
    assert marker in classes(["NA"], classes=["A", "B", marker]) and "is read as a tag" in caplog.text


def test_an_empty_row_of_a_parquet_file_is_no_node(tmp_path):
    def graph(frame):
        frame.to_parquet(tmp_path / "t.parquet")
        return from_tables(nodes={"film": {"table": tmp_path / "t.parquet", "id": "id"}}, edges=[TAGS])

    gapped = FRAME.astype({"tag": "category"}).assign(sizes=[[1]] * 4).reindex([0, 9, 1, 2, 3])
    assert plain(graph(gapped)) == plain(graph(FRAME))
    with pytest.raises(ValueError, match="row 4, column 'id': film 'b' is on row 3"):
        graph(gapped.replace({"id": {"c": "b"}}))
    with pytest.raises(ValueError, match="row 2, column 'id': the id is missing"):
        graph(gapped.assign(genre="x"))
