"""Uniform walks over all node types, and the skip-gram pairs and negatives that follow from them."""

import itertools
import math

import torch
from torch import Tensor

from hetkern.graph.fields import as_tensor, check_type, edge_set
from hetkern.graph.hetero import HeteroGraph
from hetkern.graph.indexing import MAX_NODES, check_integers, offsets, whole_number
from hetkern.ops.plain.draws import draws, key_of
from hetkern.sampling.checks import Device, Ids, device_or, kernels_for, node_ids


class WalkGraph:
    """A graph as walkers see it: one numbering of all nodes, and for each node the set of its neighbours.

    Args:
        graph: its relations are copied, at 4 bytes for each edge and direction.
        device: where walks run; by default the graph's.
        directed: walks each relation only from its source to its destination.

    Attributes:
        types, num_nodes: the node types, and the node count of each.
        first: each type's first global id. Node i of type t is `first[t] + i`.
        size: the node count over all types.
        reachable: the types that some move leads to.
    """

    def __init__(self, graph: HeteroGraph, device: Device = None, *, directed: bool = False) -> None:
        self.device = device_or(graph.device, device)
        self.types, self.num_nodes = list(graph.num_nodes), dict(graph.num_nodes)
        *firsts, self.size = itertools.accumulate(self.num_nodes.values(), initial=0)
        if self.size > MAX_NODES:
            raise ValueError(f"walks take at most {MAX_NODES:,} nodes over all types, got {self.size:,}")
        self.first = dict(zip(self.types, firsts, strict=True))
        self.bounds = torch.tensor([*firsts, self.size], dtype=torch.int32, device=self.device)
        ends = [key[2:] if directed else key[::2] for key, edges in graph.edges.items() if edges.numel()]
        self.reachable = [kind for kind in self.types if any(kind in pair for pair in ends)]
        # Type by type, which bounds the memory that sorting takes.
        lists = [self._neighbours(graph, kind, directed) for kind in self.types]
        none = self.bounds[:0]
        self.indptr = offsets(torch.cat([none, *(degrees for degrees, _ in lists)]))
        self.indices = torch.cat([none, *(indices for _, indices in lists)])

    def degrees(self) -> Tensor:
        """int64 [size]: each node's number of distinct neighbours."""
        return self.indptr.diff()

    def number(self, kind: str, ids: Ids) -> Tensor:
        """The int64 global ids of these nodes of one type."""
        check_type("kind", kind, self.num_nodes)
        return node_ids("ids", ids, self.num_nodes[kind], self.device) + self.first[kind]

    def type_of(self, nodes: Tensor) -> Tensor:
        """int32: for each global id, its type's place in `types`."""
        return torch.bucketize(nodes.contiguous(), self.bounds[1:-1], right=True, out_int32=True)

    def _neighbours(self, graph: HeteroGraph, kind: str, directed: bool) -> tuple[Tensor, Tensor]:
        """The degrees of one type's nodes, and their neighbours in rising order."""
        moves = [self.bounds.new_empty(2, 0)]
        for (source, _, destination), edges in graph.edges.items():
            if source == kind:
                moves.append(torch.stack([edges[0], edges[1] + self.first[destination]]).to(self.bounds))
            if destination == kind and not directed:
                moves.append(torch.stack([edges[1], edges[0] + self.first[source]]).to(self.bounds))
        nodes, neighbours = edge_set(f"the edges of {kind!r}", torch.cat(moves, 1), self.num_nodes[kind], self.size)
        return nodes.bincount(minlength=self.num_nodes[kind]), neighbours.int()


def random_walks(
    walker: WalkGraph, starts: Ids, length: int = 30, seed: int = 0, *, backend: str | None = None
) -> Tensor:
    """int32 [starts, length]: each start, then its moves to uniform neighbours, with -1 after a dead end.

    All ids are global. Rows are independent, so repeat a start to walk from it several times.
    """
    starts = node_ids("starts", starts, walker.size, walker.device).int()
    length, key = whole_number("length", length, 1), key_of("uniform walks", seed)
    ops = kernels_for("walks", backend, walker.device)
    if not len(starts) or not len(walker.indices):
        return torch.nn.functional.pad(starts[:, None], (0, length - 1), value=-1)
    return ops.uniform_walks(walker.indptr, walker.indices, starts, length, key)


def window_pairs(walks: Tensor, window: int = 5) -> Tensor:
    """[2, pairs]: the nodes at every two places of a walk that are at most `window` apart, in both orders."""
    walks, window = check_integers("walks", walks, dims=2), whole_number("window", window, 1)
    gaps = range(1, min(window + 1, walks.shape[1]))
    earlier = torch.cat([walks[:, :0], *(walks[:, :-gap] for gap in gaps)], 1).flatten()
    later = torch.cat([walks[:, :0], *(walks[:, gap:] for gap in gaps)], 1).flatten()
    if not (present := (earlier | later) >= 0).all():
        earlier, later = earlier[present], later[present]
    return torch.cat([earlier, later, later, earlier]).view(2, 2 * len(later))


class NegativeSampler:
    """Draws nodes within a type, each with a probability in proportion to `frequency ** power`.

    Args:
        walker: gives the types and the device.
        power: 0.75 is the paper's. With 0, draws are uniform over the nodes that have any frequency.
        frequency: [walker.size]; by default the degree, which is how often a long walk meets a node. A type whose
            frequencies are all 0 is drawn uniformly.
    """

    def __init__(self, walker: WalkGraph, power: float = 0.75, frequency: Tensor | None = None) -> None:
        if not 0 <= power < math.inf:
            raise ValueError(f"power must be finite and at least 0, got {power}")
        # Weighed on the host and summed as integers, so that every device draws the same nodes.
        frequency = as_tensor("frequency", walker.degrees() if frequency is None else frequency).cpu().double()
        if frequency.shape != (walker.size,):
            raise ValueError(f"frequency must have shape [{walker.size}], got {list(frequency.shape)}")
        if not ((frequency >= 0) & frequency.isfinite()).all():
            raise ValueError("frequency must be finite and at least 0 for every node")
        weights = torch.cat([_weights(part, power) for part in frequency.split(list(walker.num_nodes.values()))])
        self.walker, self._before = walker, offsets(weights).to(walker.device)
        self._type_before = self._before[walker.bounds]
        self._type_total = self._type_before.diff()

    def __call__(self, like: Tensor, seed: int = 0) -> Tensor:
        """For each global id in `like`, a node of its type. The -1 that pads a walk stays. Never waits for the GPU."""
        flat = check_integers("like", as_tensor("like", like).flatten(), dims=1).to(self.walker.device)
        kind = self.walker.type_of(flat)
        fraction = (draws(key_of("negatives", seed), len(flat), flat.device) & (2**52 - 1)).double() / 2**52
        mass = self._type_before[kind] + (fraction * self._type_total[kind]).long()
        drawn = torch.searchsorted(self._before[1:], mass, right=True).to(flat.dtype)
        return torch.where((flat >= 0) & (flat < self.walker.size), drawn, -1).view(like.shape)


def _weights(frequency: Tensor, power: float) -> Tensor:
    """int64 weights for one type. At most 2^31 each, so the sum over all nodes fits."""
    if not frequency.any():
        return torch.ones_like(frequency, dtype=torch.int64)
    return ((frequency / frequency.max()) ** power * (frequency > 0) * 2**31).ceil().long()
