import json
import zipfile

import pytest

import hetkern
from tests.data.support import named_edges, plain, write_files

INFO = {
    "node.dat": {"node type": {"0": "film", "1": "actor"}},
    "link.dat": {"link type": {"2": {"start": 0, "end": 0, "meaning": "film-follows-film"}}},
    "label.dat": {"node type": {"0": {"0": "Drama", "1": "Comedy", "2": "Horror"}}},
}
FILES = {
    "info.dat": json.dumps(INFO),
    "node.dat": '0\t"Up\t0\t1,2\n1\tIt\t0\t3,4\n2\tIt\t0\t5,6e-1\n3\t\t1\n4\tNA\t1\n',
    "link.dat": "0\t3\t0\t1\n2\t4\t0\t1\n4\t2\t1\t1\n3\t0\t1\t1\n2\t1\t2\t1.0\n1\t3\t3\t1\n",
    "label.dat": "0\t\t0\t1\n",
    "label.dat.test": "2\t\t0\t0\n",
}


def test_a_folder(tmp_path):
    graph = hetkern.load(write_files(tmp_path, FILES))
    assert ["/".join(key) for key in graph.edges] == ["film/to/actor", "film/follows/film", "film/to_3/actor"]
    assert named_edges(graph, "film/to/actor") == {('"Up', "3"), ("It#2", "NA")}
    assert graph.x["film"].flatten().tolist() == pytest.approx([1, 2, 3, 4, 5, 0.6]) and "actor" not in graph.x
    assert graph.y["film"].tolist() == [1, -1, 0] and graph.classes["film"] == ["Drama", "Comedy", "Horror"]
    assert [part.tolist() for part in graph.splits["hgb"]] == [[0], [], [2]]


@pytest.mark.parametrize("prefix", ["", "deep/set/"])
def test_an_archive_with_crlf_equals_the_folder(tmp_path, prefix):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name, text in FILES.items():
            archive.writestr(prefix + name, "\ufeff" + text.replace("\n", "\r\n"))
    assert plain(hetkern.load(tmp_path / "set.zip")) == plain(hetkern.load(write_files(tmp_path, FILES)))


def test_several_classes_for_a_node(tmp_path):
    graph = hetkern.load(write_files(tmp_path, FILES | {"label.dat": "0\t\t0\t1,0\n"}))
    assert graph.y["film"].tolist() == [[1, 1, 0], [-1, -1, -1], [1, 0, 0]]


def test_names_in_a_plain_info_file(tmp_path):
    info = "TYPE\tMEANING\n0\t\tBOOK\n1\t\tPEOPLE\n\nLINK\tSTART\tEND\tMEANING\n0\t\t0\t\t1\tBOOK-by-PEOPLE\n"
    assert ("book", "by", "people") in hetkern.load(write_files(tmp_path, FILES | {"info.dat": info})).edges


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("node.dat", "4\t\t1", "line 6: node 4 is listed twice"),
        ("node.dat", "5\t\t0\t1,nan", "line 6: .*NaN"),
        ("node.dat", "5\t\t0\t1", "line 6: node 5 has 1 features"),
        ("node.dat", "5", "line 6: expected id"),
        ("link.dat", "0\t9\t0\t1", "row 7: node 9 is not in node.dat"),
        ("link.dat", "0\t1\t0\t1", "row 7: relation 0 joins other"),
        ("label.dat.test", "0\t\t0\t1", "line 2: .*must not overlap"),
        ("label.dat", "1\t\t0\t3", "line 2: expected classes from 0 to 2"),
        ("info.dat", "}", "Extra data"),
    ],
)
def test_bad_lines_are_named(tmp_path, name, line, message):
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        hetkern.load(write_files(tmp_path, FILES | {name: FILES[name] + line}))


def test_a_damaged_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name, text in FILES.items():
            archive.writestr(name, text)
    (tmp_path / "set.zip").write_bytes((tmp_path / "set.zip").read_bytes().replace(b"3,4", b"3,5"))
    with pytest.raises(ValueError, match=r"set\.zip: node\.dat: .*corrupt"):
        hetkern.load(tmp_path / "set.zip")


@pytest.mark.parametrize(
    ("path", "counts", "links", "y"),
    [
        ("hgb-imdb/IMDB.zip", {"movie": 4932, "director": 2393, "actor": 6124, "keyword": 7971}, 86_642, (4932, 5)),
        ("hgb-aminer/AMiner.zip", {"paper": 6564, "author": 13_329, "reference": 35_890}, 153_676, (6564,)),
    ],
)
def test_real_archives(data_dir, path, counts, links, y):
    graph = hetkern.load(data_dir / path)
    assert graph.num_nodes == counts and graph.y[graph.labelled_type].shape == y
    assert 2 * sum(edges.shape[1] for edges in graph.edges.values()) == links


def archived(path, links):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("node.dat", "0\ta\t0\n1\tb\t1\n")
        archive.writestr("link.dat", "0\t1\t0\t1\n" + links)
    return path


@pytest.mark.parametrize(
    ("link", "message"),
    [("0\tq\t0\t1", "at row 2, column 2"), ("0\t1", "at row 2$"), ("0\t1\t0.5\t1", "row 2: a relation must be")],
)
def test_a_bad_link_is_found_by_its_row_from_1(tmp_path, link, message):
    with pytest.raises(ValueError, match=message):
        hetkern.load(archived(tmp_path / "data.zip", link))


def test_damage_that_garbles_a_line_is_named_as_damage(tmp_path):
    path = archived(tmp_path / "data.zip", "0\t1\t0\t1\n" * 10_000)
    path.write_bytes(path.read_bytes().replace(b"0\t1\t0", b"0\t?\t0", 1))
    with pytest.raises(ValueError, match=r"link.dat: the file is cut short or corrupt"):
        hetkern.load(path)
