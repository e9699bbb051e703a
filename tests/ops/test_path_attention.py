import gc
import weakref

import pytest
import torch

import hetkern
from hetkern.ops import path_attention as module
from hetkern.ops.capture_cache import CaptureCache
from hetkern.ops.path_attention import path_attention
from tests.support import DEVICES, assert_near, needs_gpu


def random_graphs(sizes, device="cpu"):
    pairs = [torch.stack([torch.randint(src, (20,)), torch.randint(dst, (20,))]) for src, dst in sizes]
    return [hetkern.Adjacency.from_edge_index(own.to(device), size) for own, size in zip(pairs, sizes, strict=True)]


def check(graphs):
    device = graphs[0].device
    parts = [
        [torch.randn(size, device=device) for size in ((g.num_src, 2, 4), (g.num_src, 2), (g.num_dst, 2))]
        for g in graphs
    ]
    want = torch.cat([hetkern.attention(graph, *own) for graph, own in zip(graphs, parts, strict=True)])
    assert_near(path_attention(graphs, *map(torch.cat, zip(*parts, strict=True))), want, 1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("limit", [10, 60, 1000])
def test_equals_separate_calls_however_many_are_merged(monkeypatch, device, limit):
    monkeypatch.setattr(module, "_MERGED_EDGES", limit)
    check(random_graphs([(5, 3), (2, 7), (4, 4)], device))


def test_a_new_graph_at_a_freed_address_is_not_mistaken_for_the_old():
    for _ in range(20):
        check(random_graphs([(5, 5), (5, 5)]))


def test_the_merged_graph_is_reused_and_dies_with_any_of_its_parts():
    graphs = random_graphs([(5, 5), (5, 5)])
    merged = weakref.ref(module._as_one(graphs))
    assert merged() is module._as_one(graphs)
    graphs.pop()
    gc.collect()
    assert merged() is None


def test_the_cache_keeps_the_most_recent():
    cache, cpu = CaptureCache(limit=2), torch.device("cpu")
    first = {key: cache.get(key, cpu, object) for key in "abac"}
    assert cache.get("a", cpu, object) is first["a"]
    assert cache.get("b", cpu, object) is not first["b"]


@needs_gpu
def test_the_cache_keeps_what_a_cuda_graph_reads():
    cache, device = CaptureCache(limit=1), torch.device("cuda")
    held = cache.get("held", device, lambda: torch.ones(1, device=device))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        cache.get("held", device, object).add_(1)
    for key in "ab":
        cache.get(key, device, object)
    assert cache.get("held", device, object) is held
