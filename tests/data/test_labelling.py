import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hetkern.data.labelling import divide


@given(y=st.lists(st.integers(0, 3), min_size=1, max_size=200), seed=st.integers(0, 9))
def test_each_class_is_divided_in_proportion_whatever_the_order(y, seed):
    y, names = np.array(y), np.arange(len(y))
    part = divide(names, y, [0.1, 0.3], seed)
    for c in set(y):
        counts = np.bincount(part[y == c], minlength=3)
        assert counts[0] >= 1 and np.abs(counts - counts.sum() * np.array([0.6, 0.1, 0.3])).max() <= 1.001
    assert np.array_equal(divide(names[::-1], y[::-1], [0.1, 0.3], seed)[::-1], part)


def test_new_rows_move_few_old_ones_and_a_new_seed_many():
    names, y = np.arange(2200), np.zeros(2200, int)
    old = divide(names[:2000], y[:2000], [0.2, 0.2])
    assert (divide(names, y, [0.2, 0.2])[:2000] != old).mean() < 0.02
    assert (divide(names[:2000], y[:2000], [0.2, 0.2], seed=1) != old).mean() > 0.4
