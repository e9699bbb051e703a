import functools
import importlib.util

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("torch_geometric") else ["test_*.py"]


@pytest.fixture
def compiled():
    """Compiles a model whole. Compiling it a second time is an error."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture
def conversions(monkeypatch):
    """A list that grows by one with each conversion of a layer's graphs."""
    from hetkern.pyg import cache

    seen, convert = [], cache.Conversion
    monkeypatch.setattr(cache, "Conversion", lambda graphs, request: seen.append(request) or convert(graphs, request))
    return seen
