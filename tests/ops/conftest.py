import pytest


@pytest.fixture
def always_scan():
    """Makes the backends scan bicliques that are too small to be worth it."""
