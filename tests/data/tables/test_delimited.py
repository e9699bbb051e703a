import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern.data import from_tables
from hetkern.data.tables import delimited
from tests.data.support import named_edges, plain
from tests.data.tables.films import FILMS, LIKES, read


def resaved(text, cell=lambda cell: cell, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(cell, row) for row in csv.reader(io.StringIO(text)))
    return out.getvalue()


def upper_header(text):
    header, _, rest = text.partition("\n")
    return f"{header.upper()}\n{rest}"


WAYS = {
    "semicolons and decimal commas": lambda t: resaved(t, lambda c: c.replace(".", ","), delimiter=";"),
    "thousands": lambda t: resaved(t, lambda c: c.replace(".", ",").replace("1234", "1.234"), delimiter=";"),
    "quoted thousands": lambda t: t.replace("1234.5", '"1,234.5"'),
    "tabs": lambda t: resaved(t, delimiter="\t"),
    "all quoted": lambda t: resaved(t, quoting=csv.QUOTE_ALL),
    "space after commas": lambda t: resaved(t, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "padded": lambda t: resaved(t, lambda c: f" {c}\xa0"),
    "byte-order mark": lambda t: "\ufeff" + t,
    "crlf": lambda t: t.replace("\n", "\r\n"),
    "cr": lambda t: t.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "empty lines": lambda t: "\n" + t.replace("\n", "\n\n"),
    "empty rows": lambda t: t.replace("\n", "\n ,\n  \n"),
    "title": lambda t: 'Our "best, so far\nsep=,\n\n' + t,
    "header in capitals": upper_header,
    "values in other case": lambda t: t.replace("10,Up", "10,UP").replace("PG,Café", "pg,CAFÉ").replace("val", "Val"),
    "class in other case": lambda t: t.replace("Drama,test", "drama,test"),
    "trailing delimiter": lambda t: t.replace("\n", ",\n"),
    "trailing delimiter below the header": lambda t: t.replace("\n", ",\n").replace(",\n", "\n", 1),
    "decomposed accents": lambda t: t.replace("é", "e\u0301"),
    "cell over two lines": lambda t: t.replace("spy, a", "spy,\na"),
    "wrapped name": lambda t: t.replace("\n", ",\n").replace(",\n", ',"a long\r\nname"\n', 1),
    "header again": lambda t: t + t.partition("\n")[0],
    "header again, marked": lambda t: t + "\ufeff" + t.partition("\n")[0],
    "header again, marked and quoted": lambda t: t + "\ufeff" + resaved(t.partition("\n")[0], quoting=csv.QUOTE_ALL),
    "header again, padded": lambda t: t + t.partition("\n")[0].replace(",", " , "),
}


@pytest.mark.parametrize("block", [1, 1 << 20])
@pytest.mark.parametrize("way", WAYS)
def test_files_as_people_save_them(tmp_path, monkeypatch, way, block):
    clean = plain(read(tmp_path))
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block)
    assert plain(read(tmp_path, WAYS[way](FILMS), WAYS[way](LIKES))) == clean


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    with pytest.raises(ValueError, match=r"films\.csv: line \d: the text is not utf-8.*set encoding"):
        read(tmp_path, FILMS.encode(encoding))
    assert plain(read(tmp_path, FILMS.encode(encoding), node={"encoding": encoding})) == plain(read(tmp_path))


def test_text_that_cannot_be_decoded_is_placed_far_into_a_file(tmp_path):
    with pytest.raises(ValueError, match="line 300002: the text is not utf-8"):
        read(tmp_path, likes=b"user,film\n" + b"1,007\n" * 300_000 + b"J\xfcrgen,7\n" + b"1,007\n" * 300_000)


@pytest.mark.parametrize("end", [b"\r", b"\r\n"])
def test_text_that_cannot_be_decoded_is_placed_with_any_line_ends(tmp_path, end):
    with pytest.raises(ValueError, match="line 3: the text is not utf-8"):
        read(tmp_path, likes=end.join([b"user,film", b"1,007", b"J\xfcrgen,7"]))


def test_a_wrapped_name_has_a_space_for_its_line_break(tmp_path):
    likes = LIKES.replace("user", '"user \nname"')
    assert plain(read(tmp_path, likes=likes, edge={"source": "user name"})) == plain(read(tmp_path))


def test_a_wrapped_header_may_repeat(tmp_path):
    likes = LIKES.replace("user", '"élu \nname"') + '"élu\r\nname",film\n'
    assert plain(read(tmp_path, likes=likes, edge={"source": "élu name"})) == plain(read(tmp_path))


def test_a_row_that_is_the_header_in_other_case_is_neither_skipped_nor_read(tmp_path):
    with pytest.raises(ValueError, match=f"line {len(LIKES.splitlines()) + 2}: the row is the header in other"):
        read(tmp_path, likes=LIKES + "user,film\nUser,Film\n")


def test_no_header_and_gzip(tmp_path):
    (tmp_path / "likes.txt.gz").write_bytes(gzip.compress(LIKES.partition("\n")[2].replace(",", " ").encode()))
    edge = {"table": tmp_path / "likes.txt.gz", "header": ["user", "film"], "delimiter": " "}
    assert plain(read(tmp_path, edge=edge)) == plain(read(tmp_path))


@pytest.mark.parametrize("block", [1, 1 << 20])
@pytest.mark.parametrize(
    ("likes", "message"),
    [
        ("", "the file is empty"),
        ("user,flim\n1,7\n", "there is no column 'film'; did you mean 'flim'"),
        ("Title\nuser;movie\n1;7\n", "there is no column 'film'; the columns are 'user', 'movie'"),
        ("user,film,film\n1,7,7\n", "more than one column is called 'film'"),
        ('user,film\n1,"7\n2,7\n3,7\n', "line 2: a quote"),
        ('user,film\n1,"7\n2,"7\n3,7\n', "line 2: a quote"),
        ("user,film\n1,7\n\n2\n", "line 4: the row has 1 cell"),
        ("user,film\n1,7\nDoe, J,7\n", "line 3: the row has 3 cell.*needs quotes"),
        ("user,film,note\n1,7,\nDoe,7,7,\n", "line 3: the row has 4 cell"),
        ("Title\n\nuser,film\n1,7\n\n2,7\n3,8\n", "line 7, column 'film': unknown film '8'"),
        ('user,film\n"a\nb",7\n3,8\n', "line 4, column 'film': unknown film '8'"),
        ("user,film\n1,7\n2,7\n3,07\n", "line 4, column 'film': unknown film '07'; did you mean '007'"),
    ],
)
def test_faults_are_placed(tmp_path, monkeypatch, likes, message, block):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block)
    with pytest.raises(ValueError, match=rf"likes\.csv: {message}"):
        read(tmp_path, likes=likes)


IDS = st.sampled_from(["0", "7", "07", "-0", "+7", "0x7", "7.0", "1e3", "2147483648", "NA"])
IDS |= st.integers(0, 30).map(str) | st.text('x7,;"\t\n é', min_size=1).map(lambda text: f"<{text}>")


def pairs_in(path):
    graph = from_tables(edges=[{"relation": "s/r/d", "table": path, "source": "a", "destination": "b"}])
    return named_edges(graph, "s/r/d")


@settings(max_examples=150)
@given(rows=st.lists(st.tuples(IDS, IDS), min_size=1), delimiter=st.sampled_from(",;\t|"), block=st.integers(1, 40))
def test_any_ids_come_back_as_written(tmp_path, monkeypatch, rows, delimiter, block):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block)
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("a", "b"), *rows])
    assert pairs_in(tmp_path / "t.csv") == set(rows)


@settings(max_examples=150)
@given(place=st.integers(0, len(FILMS)), cut=st.integers(0, 200), junk=st.text(',;"\n\r\0 |7.é', max_size=3))
def test_a_mangled_table_is_read_or_named(tmp_path, place, cut, junk):
    try:
        graph = read(tmp_path, FILMS[:place] + junk + FILMS[place + cut :], "user,film\n1,007\n")
    except ValueError as error:
        assert ".csv: " in str(error) or "no table or column names" in str(error)
    else:
        assert "007" in graph.ids["film"]
