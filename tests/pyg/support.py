"""Holds a drop-in against PyG's own layer in float64."""

import copy
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_map_only
from torch_geometric import EdgeIndex

import hetkern
from hetkern.pyg.fused_layer import FusedLayer
from tests.support import DEVICES, assert_near

DEVICE = DEVICES[-1]
FORMS = ["int64", "int32", "strided", "EdgeIndex", "coo", "csr"]
METADATA = ["a", "b", "c"], [("b", "r", "a"), ("a", "s", "a"), ("a", "t", "b"), ("b", "u", "a"), ("c", "v", "b")]
COUNTS = {"a": 9, "b": 7, "c": 4}


def random_edges(num_src, num_dst, count, device=DEVICE):
    count = count if num_src and num_dst else 0
    return torch.stack([torch.randint(max(n, 1), (count,)) for n in (num_src, num_dst)]).to(device)


def random_inputs(counts=COUNTS, relations=METADATA[1], edges=20, width=5, device=DEVICE):
    x = {kind: torch.randn(count, width).to(device) for kind, count in counts.items()}
    return x, {r: random_edges(counts[r[0]], counts[r[2]], edges, device) for r in relations}


def in_form(edges, size, form):
    if form in ("coo", "csr"):
        matrix = torch.sparse_coo_tensor(edges.flip(0), torch.ones_like(edges[0]).float(), size[::-1]).coalesce()
        return matrix if form == "coo" else matrix.to_sparse_csr()
    if form == "strided":
        return edges.t().contiguous().t()
    return EdgeIndex(edges, sparse_size=size) if form == "EdgeIndex" else edges.to(getattr(torch, form))


def fused_only():
    """Fails any drop-in that takes PyG's path."""
    return mock.patch.object(FusedLayer, "_check_input", side_effect=AssertionError("took PyG's path"))


def accelerated(model):
    return hetkern.accelerate(copy.deepcopy(model))


def results(model, args, kwargs, dtype):
    """The outputs, then the gradients of a fixed random loss for the inputs and the parameters."""

    def leaf(x):
        is_feature = x.is_floating_point() and x.layout == torch.strided
        return x.detach().to(dtype).requires_grad_() if is_feature else x

    args, kwargs = tree_map_only(torch.Tensor, leaf, (args, kwargs))
    outputs = tree_flatten(model(*args, **kwargs))[0]
    random = torch.Generator().manual_seed(0)
    terms = [(y * torch.randn(y.shape, generator=random).to(y)).sum() for y in outputs if _has_gradient(y)]
    inputs = [x for x in tree_flatten((args, kwargs))[0] if _has_gradient(x)] + list(model.parameters())
    return outputs + list(torch.autograd.grad(sum(terms), inputs, allow_unused=True) if terms else [])


def assert_same(got, want, tolerance=1e-4):
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert (ours is None) == (theirs is None), f"result {number}"
        if ours is not None:
            assert_near(ours.to_dense(), theirs.to_dense(), tolerance, tolerance / 5, f"result {number}")


def assert_as_pyg(model, *args, ours=None, our_args=None, **kwargs):
    """Requires PyG's outputs and gradients, None for None, from the fused kernels."""
    # With int32 indices, torch 2.11 on the CPU can give PyG's layers wrong gradients.
    wide = tree_map_only(torch.Tensor, lambda x: x.long() if x.dtype == torch.int32 else x, args)
    want = results(copy.deepcopy(model).double(), wide, kwargs, torch.float64)
    with fused_only():
        got = results(accelerated(model) if ours is None else ours, our_args or args, kwargs, torch.float32)
    assert_same(got, want)


def _has_gradient(x):
    return isinstance(x, torch.Tensor) and x.requires_grad and x.layout == torch.strided
