import pytest

from hetkern.backend import interpreting, why_unusable


@pytest.fixture(autouse=True)
def _wide_programs(monkeypatch):
    """Triton's interpreter pays for each program, and hardly for its width."""
    if interpreting() and why_unusable("triton") is None:
        for name in "walks.WALKERS", "walks.RANKED", "metapath_neighbours.LANES":
            monkeypatch.setattr(f"hetkern.kernels.{name}", 4096)
