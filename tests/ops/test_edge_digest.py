import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hetkern.ops.edge_digest import _KEY, EdgeDigest, EdgeList, Ids
from tests.support import device_of, usable

BACKENDS = usable("triton", "cpu", "torch")


def mix(x):
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        x = (x ^ (x >> shift)) * factor % 2**64
    return x


def as_list(edges, num_nodes=9, shifts=(0, 0)):
    return EdgeList(*(Ids(ids, num_nodes, shift) for ids, shift in zip(edges, shifts, strict=True)))


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.sampled_from([5, 0, 65, 2100]), st.sampled_from([torch.int64, torch.int32]), st.booleans()),
        min_size=1,
        max_size=3,
    )
)
def test_follows_the_formula(backend, shapes):
    torch.manual_seed(0)
    device, relations = device_of(backend), []
    for count, dtype, strided in shapes:
        edges = torch.randint(-1, 10, (count, 2), dtype=dtype).to(device).t()
        relations.append(edges if strided else edges.contiguous())
    pairs = torch.cat(relations, 1).t().tolist()
    packed = torch.empty(2, len(pairs), dtype=torch.int32, device=device)
    lists = [as_list(edges, shifts=(k, 2 * k)) for k, edges in enumerate(relations)]
    digest, out_of_range, loops = EdgeDigest(backend)(lists, packed).tolist()
    terms = (mix(((s << 32) + d + place * _KEY) % 2**64) for place, (s, d) in enumerate(pairs))
    assert digest % 2**64 == sum(terms) % 2**64
    assert out_of_range == sum(not (0 <= s < 9 and 0 <= d < 9) for s, d in pairs)
    assert loops == sum(s == d for s, d in pairs)
    shifted = [edges + edges.new_tensor([[k], [2 * k]]) for k, edges in enumerate(relations)]
    assert torch.equal(packed, torch.cat(shifted, 1).int())


@pytest.mark.parametrize("backend", BACKENDS)
def test_work_shared_among_threads_and_programs_adds_up(backend):
    device = device_of(backend)
    count = {"cuda": 3_000_000, "cpu": 5_000 if backend == "triton" else 200_000}[device]
    lists = [as_list(torch.randint(9, (2, size)).to(device)) for size in (count, 3, count // 2)]
    assert torch.equal(EdgeDigest(backend)(lists), EdgeDigest("torch")(lists))


def test_small_graphs_and_their_reorderings_all_differ():
    digest, graphs = EdgeDigest(), torch.tensor(list(itertools.product(range(3), repeat=6))).view(-1, 2, 3)
    assert len({int(digest([as_list(edges)])[0]) for edges in graphs}) == len(graphs)
