import gzip

import pandas as pd
import pytest

import hetkern
from hetkern.data import files
from tests.data.support import plain, write_files

EDGES = "raw/relations/author___writes___paper/edge"
FILES = {
    "raw/num-node-dict": "author,paper\n2,4\n",
    "raw/triplet-type-list": "author,writes,paper\n",
    "raw/nodetype-has-label": "author,paper\nFalse,True\n",
    EDGES: "1,3\n0,2\n",
    "raw/relations/author___writes___paper/num-edge-list": "2\n",
    "raw/node-feat/paper/node-feat": "0.5,1\n2,3\n4,5\n6,7\n",
    "raw/node-feat/paper/node_year": "2015\n2016\n2017\n2018\n",
    "raw/node-label/paper/node-label": "1\n0\nnan\n1\n",
    "split/time/nodetype-has-split": "author,paper\nFalse,True\n",
    "split/time/paper/train": "0\n",
    "split/time/paper/valid": "1\n",
    "split/time/paper/test": "3\n",
}


def packed(texts):
    return {f"{name}.csv.gz": gzip.compress(text.encode()) for name, text in texts.items()}


def test_the_raw_layout(tmp_path):
    graph = hetkern.load(write_files(tmp_path / "a", packed(FILES)))
    assert graph.num_nodes == {"author": 2, "paper": 4} and graph.y["paper"].tolist() == [1, 0, -1, 1]
    assert graph.edges["author", "writes", "paper"].tolist() == [[0, 1], [2, 3]]
    assert graph.x["paper"].tolist() == [[0.5, 1], [2, 3], [4, 5], [6, 7]]
    assert [part.tolist() for part in graph.splits["time"]] == [[0], [1], [3]]
    unpacked = write_files(tmp_path / "b", {f"{name}.csv": text for name, text in FILES.items()})
    assert plain(hetkern.load(unpacked / "raw")) == plain(graph)


@pytest.mark.parametrize("y", [[1, 0, None, 1], [[1, 0], [0, 1], [None, None], [1, 1]]])
def test_missing_labels_as_pandas_writes_them(tmp_path, y):
    labels = pd.DataFrame(y)
    changes = {
        "raw/node-label/paper/node-label": labels.to_csv(header=False, index=False),
        "split/time/paper/valid": "",
    }
    graph = hetkern.load(write_files(tmp_path, packed(FILES | changes)))
    assert graph.y["paper"].view(4, -1).tolist() == labels.fillna(-1).to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (EDGES, "1,3\n0,4\n", r"edge\.csv\.gz: row 2: there is no paper 4"),
        (EDGES, "1,3\n0,x\n", r"edge\.csv\.gz: .*Row #2.*'x'"),
        (EDGES, "1,3\n0,\n", r"edge\.csv\.gz: .*Row #2"),
        ("split/time/paper/train", "0,2\n", "Expected 1 columns, got 2"),
        (EDGES, "1,3\n", "as num-edge-list says"),
        ("raw/num-node-dict", "author,paper\n2,4\n2,4\n", "expected one graph"),
        ("raw/num-node-dict", "author,paper\n2,999999999\n", "over the limit"),
        ("raw/node-feat/paper/node-feat", "0\n1\nnan\n3\n", r"node-feat\.csv\.gz: .*NaN at node 2"),
        ("split/time/paper/test", "0\n", "overlaps"),
    ],
)
def test_bad_files_are_named(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        hetkern.load(write_files(tmp_path, packed(FILES | {name: text})))


def test_a_file_cut_short(tmp_path):
    content = packed(FILES)
    with pytest.raises(ValueError, match=r"edge\.csv\.gz: the file is cut short"):
        hetkern.load(write_files(tmp_path, content | {f"{EDGES}.csv.gz": content[f"{EDGES}.csv.gz"][:-5]}))


def test_a_small_file_that_unpacks_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100_000)
    with pytest.raises(MemoryError, match=r"edge\.csv\.gz: .*over the limit"):
        hetkern.load(write_files(tmp_path, packed(FILES | {EDGES: "0,0\n" * 100_000})))
