import pytest

from tests.support import usable


@pytest.fixture
def always_scan(monkeypatch):
    """Makes Triton scan bicliques that are too small to be worth it."""
    if usable("triton"):
        monkeypatch.setattr("hetkern.kernels.attention.worth_scanning", lambda layout, h: layout.bicliques is not None)
