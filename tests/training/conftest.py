import pytest

from hetkern.data import synthetic


@pytest.fixture(scope="session")
def graph():
    return synthetic.academic()
