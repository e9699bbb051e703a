import io
import zipfile

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hetkern
from hetkern.data import files
from tests.data.support import plain

PLAIN = {"num_nodes/a": 3, "num_nodes/b": 2, "edge/a/r/b": np.array([[0, 2], [1, 0]], np.int32)}
CSR = {"x_csr/b/indptr": [0, 2, 3], "x_csr/b/indices": [2, 0, 1], "x_csr/b/data": [1.0, 2, 3], "x_csr/b/shape": [2, 3]}


def rich(kind="a", ids=("007", "NA", "")):
    return hetkern.HeteroGraph(
        {kind: 3, "b!": 2},
        {(kind, "r/s%2F", "b!"): [[2, 0], [0, 1]], ("b!", "none", "b!"): [[], []]},
        x={kind: np.arange(6.0).reshape(3, 2) / 7, "b!": scipy.sparse.csr_array([[0, 1.5], [0, 0]])},
        y={kind: [[0, 1], [1, 1], [-1, -1]]},
        splits={"z": ([1], [], [0]), "a": ([0], [1], [])},
        ids={kind: ids},
        classes={kind: ["=1+1", "ü"]},
        encoders={"version": 1, "mean": [0.1]},
    )


@pytest.mark.parametrize("compress", [True, False])
@given(kind=st.text("aé/%2F. ", min_size=1), ids=st.lists(st.text(), min_size=3, max_size=3, unique=True))
def test_round_trip(tmp_path, compress, kind, ids):
    graph = rich(kind, ids)
    graph.save(tmp_path / "g.npz", compress)
    assert plain(hetkern.load(tmp_path / "g.npz", mmap=not compress)) == plain(graph)


@pytest.mark.parametrize("name", ["acm", "dblp", "yelp"])
def test_real_files_are_saved_as_they_came(data_dir, tmp_path, name):
    hetkern.load(data_dir / f"{name}.npz").save(tmp_path / "g.npz")
    with np.load(data_dir / f"{name}.npz") as want, np.load(tmp_path / "g.npz") as got:
        assert set(got) == set(want)
        for key in want:
            assert np.array_equal(got[key], want[key])
            assert got[key].dtype == want[key].dtype or key == "x/term"


def test_a_file_written_by_numpy(tmp_path):
    np.savez(tmp_path / "g.npz", **PLAIN, **CSR, **{"x/a": np.ones((3, 1), ">f2"), "ids/b": ["p", "q"]})
    graph = hetkern.load(tmp_path / "g.npz")
    assert graph.x["b"].to_dense().tolist() == [[2, 0, 1], [0, 3, 0]]
    assert graph.x["a"].dtype == torch.float32 and graph.ids["b"].tolist() == ["p", "q"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x/a": np.array([{}], object)}, "x/a: .*pickled"),
        ({"x/a": np.full((3, 1), np.nan)}, "NaN at node 0"),
        ({"edge/a/r/b": [[0], [5]]}, "out of range"),
        ({"num_nodes/a": 2**30}, "over the limit"),
        ({"version": 2}, "format version 2"),
        ({"edges/a/r/b": [[0], [0]]}, "no part of a graph file"),
        ({"y/a": [0, 1, 0], "split/s/train": [0]}, "split/s: expected the keys"),
        (CSR | {"x_csr/b/indices": [0, 1, 3]}, "x_csr/b: a column"),
        (CSR | {"x_csr/b/indptr": [0, 4, 3]}, "must rise"),
        (CSR | {"x_csr/b/shape": [2, 2**40]}, "must have shape"),
    ],
)
def test_bad_content_is_named(tmp_path, changes, message):
    np.savez(tmp_path / "g.npz", **PLAIN | changes)
    with pytest.raises(ValueError, match=rf"g\.npz: .*{message}"):
        hetkern.load(tmp_path / "g.npz")


def test_a_header_that_claims_terabytes(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 8)})
    with zipfile.ZipFile(tmp_path / "g.npz", "w") as archive:
        archive.writestr("x/a.npy", header.getvalue())
    with pytest.raises(ValueError, match="needs 32,000,000,000,000 bytes, got 0"):
        hetkern.load(tmp_path / "g.npz")


@settings(max_examples=150)
@given(place=st.integers(0, 10**6), flip=st.integers(0, 255))
def test_damage_never_changes_what_is_read(tmp_path, place, flip):
    path = tmp_path / "g.npz"
    rich().save(path)
    data = bytearray(path.read_bytes())
    data[place % len(data)] ^= flip
    path.write_bytes(data if flip else data[: place % len(data)])
    try:
        graph = hetkern.load(path)
    except (ValueError, OSError, MemoryError) as error:
        assert "g.npz" in str(error)
    else:
        assert plain(graph) == plain(rich())


def test_the_size_limit_spares_mapped_features(tmp_path, monkeypatch):
    x = torch.randn(3, 4000).half()
    hetkern.HeteroGraph({"a": 3}, {}, x={"a": x}).save(tmp_path / "g.npz", compress=False)
    monkeypatch.setattr(files, "MAX_BYTES", 10_000)
    with pytest.raises(MemoryError, match="over the limit"):
        hetkern.load(tmp_path / "g.npz")
    hetkern.load(tmp_path / "g.npz", mmap=True).x["a"].zero_()
    mapped = hetkern.load(tmp_path / "g.npz", mmap=True).x["a"]
    assert mapped.dtype == torch.float16 and torch.equal(mapped, x) and mapped.data_ptr() % 64 == 0


def test_only_features_that_shrink_are_compressed_and_those_cannot_be_mapped(tmp_path):
    x = {"a": torch.randn(500, 8), "b": torch.ones(500, 8)}
    hetkern.HeteroGraph({"a": 500, "b": 500}, {}, x=x).save(tmp_path / "g.npz")
    with zipfile.ZipFile(tmp_path / "g.npz") as archive:
        assert [archive.getinfo(f"x/{kind}.npy").compress_type for kind in x] == [
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ]
    with pytest.raises(ValueError, match="compress=False"):
        hetkern.load(tmp_path / "g.npz", mmap=True)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    (tmp_path / "g.npz").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match=r"g\.npz: No space"):
        rich().save(tmp_path / "g.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_file_fitted_otherwise_is_refused(tmp_path):
    rich().save(tmp_path / "g.npz")
    assert hetkern.load(tmp_path / "g.npz", rich().encoders).encoders == rich().encoders
    with pytest.raises(ValueError, match="fitted to other data"):
        hetkern.load(tmp_path / "g.npz", {"version": 1, "mean": [0.2]})


def test_names_saved_by_numpy(tmp_path):
    path = tmp_path / "g.npz"
    np.savez(path, **{"num_nodes/a": 2, "ids/a": np.array([b"007", "é".encode()])})
    assert hetkern.load(path).ids["a"].tolist() == ["007", "é"]
    np.savez(path, **{"num_nodes/a": 2, "ids/a": np.array([["x"], ["y"]])})
    with pytest.raises(ValueError, match="ids/a: expected one dimension"):
        hetkern.load(path)
