import pytest

from hetkern.data import from_tables


def numbers(folder, cells, delimiter="\t", **keys):
    (folder / "t.csv").write_text("".join(f"{cell}{delimiter}k\n" for cell in ["n", *cells]), "utf-8")
    nodes = {"a": {"table": folder / "t.csv", "numbers": "n", "scale": False} | keys}
    return from_tables(nodes=nodes, edges=[{"relation": "a/r/b", "destination": "k"}]).x["a"].flatten().tolist()


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (["1.234", "950"], {}, [1.234, 950]),
        (["1.234", "0,5"], {}, [1234, 0.5]),
        (["1,234", "0.5"], {}, [1234, 0.5]),
        (["1,234", "1,234,567"], {}, [1234, 1234567]),
        (["1,234", "950"], {"decimal": ","}, [1.234, 950]),
        (["1\u202f234,5", "\u22122", "+1e3", ",5"], {}, [1234.5, -2, 1000, 0.5]),
        (["007", "1'000", "2."], {}, [7, 1000, 2]),
        (["1", "", "NA", "3"], {"fill": "mean"}, [1, 2, 2, 3]),
        (["1", "999", "3"], {"fill": "mean", "missing": [999]}, [1, 2, 3]),
        (["1 2", "", "3 4"], {"fill": "mean", "separators": {"n": " "}}, [1, 2, 2, 3, 3, 4]),
        (["[ 0.5  2. ]", "3 4 "], {"separators": {"n": " "}}, [0.5, 2, 3, 4]),
        (
            ["[0.5, -2e-1]", "[]", "[3, nan]"],
            {"fill": "mean", "separators": {"n": ","}},
            [0.5, -0.2, 1.75, -0.2, 3, -0.2],
        ),
    ],
)
def test_spellings(tmp_path, cells, keys, expected):
    assert numbers(tmp_path, cells, **keys) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        (["950", "1,234"], {}, "may be decimal or group thousands"),
        (["950", "1.234"], {"delimiter": ";"}, "may be decimal or group thousands"),
        (["0.5", "0,5"], {}, "'0,5' is not a number with '.'"),
        (["1", "$2"], {"fill": "mean"}, "is not a number"),
        (["1", "inf"], {}, "too large"),
        (["1", "1e39"], {}, "too large"),
        (["1", "NaN"], {}, "missing or NaN"),
        (["1", ""], {}, "missing or NaN"),
        (["1 2", "3"], {"separators": {"n": " "}}, "the list has 1 numbers"),
    ],
)
def test_doubt_is_an_error_with_its_place(tmp_path, cells, keys, message):
    with pytest.raises(ValueError, match=rf"t\.csv: line 3, column 'n': .*{message}"):
        numbers(tmp_path, cells, **keys)
