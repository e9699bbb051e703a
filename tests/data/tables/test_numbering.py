import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetkern.data.tables import numbering


def check(values, kind, cut):
    whole = pa.array(values, kind)
    codes, cells = numbering.number_cells(pa.chunked_array([whole[:cut], whole[cut:]]))
    assert cells.to_pylist() == list(dict.fromkeys(values))
    assert cells.take(codes).to_pylist() == values and codes.dtype == np.int32


@pytest.mark.parametrize("native", [True, False])
@given(values=st.lists(st.text("a\0é", max_size=3), max_size=300), cut=st.integers(0, 9))
def test_texts(monkeypatch, native, values, cut):
    if not native:
        monkeypatch.setattr(numbering, "why_unusable", lambda _: "not built")
    check(values, pa.large_string(), cut)


def test_texts_of_each_length_that_differ_in_one_byte():
    texts = ["a" * at + middle + "a" * rest for at in range(20) for rest in range(20) for middle in ("", "b", "\0")]
    check(2 * texts, pa.large_string(), 5)


def test_enough_texts_for_hashes_to_collide():
    check([f"n{i}" for i in np.random.default_rng(0).integers(10**6, size=400_000).tolist()], pa.large_string(), 1001)


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64()])
@given(values=st.lists(st.integers(0, 127), max_size=300), cut=st.integers(0, 9))
def test_integers(kind, values, cut):
    check(values, kind, cut)
