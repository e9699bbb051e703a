"""Makes Triton's interpreter quicker, and has it refuse what would go wrong on a GPU and pass unseen on a CPU."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_NOBODY, _SEVERAL = 0, -1
# Which earlier accesses to a place race with an access.
_RACES = {"load": ("store", "atomic"), "store": ("load", "store", "atomic"), "atomic": ("load", "store")}


class Memory:
    """The bytes of one launch's tensors. Each knows which program last loaded, stored or added to it, and when."""

    def __init__(self, arguments):
        spans = []
        for start, end in sorted(_span(x) for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.numel()):
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], end)
            else:
                spans.append([start, end])
        self.starts, self.ends = np.array([[0, 0], *spans], dtype=np.int64).T
        self.offsets = np.cumsum(self.ends - self.starts) - self.ends
        self.last = {kind: np.zeros((2, int((self.ends - self.starts).sum())), dtype=np.int32) for kind in _RACES}
        self.barriers = 0

    def access(self, kind, program, pointers, mask, values=None):
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        places = self._places(pointers.data[live].astype(np.int64))
        for earlier in _RACES[kind]:
            programs, barriers = self.last[earlier][:, places]
            assert not _other(programs, program).any(), f"a {kind} races with another program's {earlier}"
            unordered = (programs == program) & (barriers == self.barriers)
            assert not unordered.any(), f"no barrier stands between a {kind} and its program's {earlier}"
        assert kind != "store" or _agree(places, values.data[live]), "a store puts two values in one place"
        programs, barriers = self.last[kind]
        programs[places] = np.where(_other(programs[places], program), _SEVERAL, program)
        barriers[places] = self.barriers

    def _places(self, addresses):
        span = np.searchsorted(self.starts, addresses, side="right") - 1
        assert ((span >= 0) & (addresses < self.ends[span])).all(), "an access is out of bounds"
        return addresses + self.offsets[span]


def _agree(places, values):
    _, first, same = np.unique(places, return_index=True, return_inverse=True)
    return values[first][same].tobytes() == values.tobytes()


def _span(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _boolean(mask):
    """Triton 3.9's interpreter widens a comparison of scalars to integers, and then refuses it as a mask."""
    return dataclasses.replace(mask, data=mask.data.astype(bool))


def _other(programs, program):
    return (programs != _NOBODY) & (programs != program)


@contextlib.contextmanager
def checked_interpreter():
    """Every access must lie within the launch's tensors, and only atomics may share a place that changes.

    One program may come back to a place after a barrier. Without one, the accesses may fall to different threads.
    """
    from triton.runtime import interpreter

    from hetkern.kernels import edge_digest

    builder, patch_lang, run = (
        interpreter.interpreter_builder,
        interpreter._patch_lang,
        interpreter.GridExecutor.__call__,
    )
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw
    digest, scopes, by_address, memory = edge_digest.edge_digest_fwd, {}, [], None

    def patch_once(fn):
        """The interpreter patches its language anew at each call of a device function. Once a launch is enough."""
        if fn.__module__ not in scopes:
            scopes[fn.__module__] = patch_lang(fn)
        return scopes[fn.__module__]

    def launch(executor, *args, **kwargs):
        nonlocal memory
        scopes.clear()
        memory = Memory((args, kwargs, by_address))
        by_address.clear()
        return run(executor, *args, **kwargs)

    def digest_of(lists, *rest):
        """This kernel finds its edges through a table of addresses."""
        by_address.extend(lists)
        return digest(lists, *rest)

    def program():
        (x, y, z), (_, ys, zs) = builder.grid_idx, builder.grid_dim
        return 1 + (x * ys + y) * zs + z

    def checked_load(pointers, mask, *rest, **named):
        memory.access("load", program(), pointers, mask)
        return load(pointers, _boolean(mask), *rest, **named)

    def checked_store(pointers, values, mask, *rest, **named):
        memory.access("store", program(), pointers, mask, values)
        return store(pointers, values, _boolean(mask), *rest, **named)

    def checked_atomic(operation, pointers, values, mask, *rest, **named):
        memory.access("atomic", program(), pointers, mask)
        return atomic(operation, pointers, values, _boolean(mask), *rest, **named)

    def barrier():
        memory.barriers += 1

    accesses = {
        "create_barrier": barrier,
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
        "create_atomic_rmw": checked_atomic,
    }
    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        mock.patch.object(edge_digest, "edge_digest_fwd", digest_of),
        mock.patch.multiple(builder, **accesses),
    ):
        yield
