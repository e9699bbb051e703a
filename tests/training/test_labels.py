import pytest

from hetkern import HeteroGraph
from hetkern.training.labels import choose_labels


def labelled(**y):
    return HeteroGraph({kind: len(own) for kind, own in y.items()}, {}, y=y)


@pytest.mark.parametrize(("nodes", "sizes"), [(1, [1, 0, 0]), (3, [2, 0, 1]), (5, [3, 1, 1]), (100, [60, 20, 20])])
def test_the_seeded_split_tests_even_the_smallest_graphs(nodes, sizes):
    assert [len(ids) for ids in choose_labels(labelled(a=[0] * nodes)).split] == sizes


def test_labels_that_cannot_be_chosen_are_named():
    with pytest.raises(ValueError, match="several types have labels"):
        choose_labels(labelled(a=[0, 1], b=[1, 0]))
    with pytest.raises(ValueError, match="no node of type 'a' has a label"):
        choose_labels(labelled(a=[-1, -1]))
