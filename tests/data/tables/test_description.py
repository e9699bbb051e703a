import pytest

import hetkern

EDGES = '[[edges]]\nrelation = "a/r/b"\ntable = "t.csv"\nsource = "s"\ndestination = "d"\n'
NODES = EDGES + '[nodes.a]\ntable = "a.csv"\n'
LABELS = NODES + '[labels]\ntype = "a"\ncolumn = "c"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"\[\[edges\]\]"),
        (EDGES.replace("[[edges]]", "[edges]"), "two brackets"),
        ("version = 2\n" + EDGES, "version is 2"),
        (EDGES + "[label]", "did you mean labels"),
        (EDGES.replace("a/r/b", "a-b"), "edges section 1: relation must be"),
        (EDGES.replace('source = "s"\n', ""), "needs both source and destination"),
        (EDGES.replace('table = "t.csv"\nsource = "s"\n', ""), r"either here or in nodes\.a"),
        (EDGES + 'encoding = "klingon"', "is unknown"),
        (EDGES + 'delimiter = "||"', "one ASCII character"),
        (EDGES + '[nodes]\ntable = "a.csv"', "expected a section"),
        (EDGES + "[nodes.A]", "'a' is spelled 'A' elsewhere"),
        (EDGES + '[nodes.a]\nnumbers = "n"', "numbers belongs beside a table"),
        (NODES + 'number = "n"', r"nodes\.a: unknown key 'number'; did you mean numbers"),
        (NODES + "scale = 1", "true or false"),
        (NODES + "text = 1", "a list of names"),
        (NODES + 'fill = "zero"', "'error' or 'mean'"),
        (LABELS.replace('type = "a"', 'type = "z"'), "type must be one of"),
        (LABELS + "val = 0.5\ntest = 0.5", "sum to less than 1"),
        (LABELS + 'split = "s"\ntest = 0.1', "either split, or val and test"),
        (LABELS + 'table = "y.csv"', "give id"),
    ],
)
def test_mistakes_are_named_before_a_table_is_opened(tmp_path, text, message):
    (tmp_path / "g.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"g\.toml: .*{message}"):
        hetkern.load(tmp_path / "g.toml")
