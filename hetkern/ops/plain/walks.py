"""Random walks in plain torch. Every backend's `walks` module has these functions, with the same results.

The graph is CSR, with int64 `indptr` and int32 `indices`. Type t holds the nodes `bounds[t]:bounds[t + 1]`. Starts,
bounds, caps, columns and results are contiguous int32, and no dimension is empty.
"""

import torch
from torch import Tensor

from hetkern.ops.plain.draws import below, draw, draws


def uniform_walks(indptr: Tensor, indices: Tensor, starts: Tensor, length: int, key: int) -> Tensor:
    """[starts, length]: each start, then its moves to uniform neighbours, with -1 after a dead end."""
    keys, node = draws(key, len(starts), starts.device), starts
    walks = [starts]
    for move in torch.arange(1, length, device=starts.device):
        node = _moved(indptr, indices, node, draw(keys, move))
        walks.append(node)
    return torch.stack(walks, 1)


def restart_walks(
    indptr: Tensor,
    indices: Tensor,
    bounds: Tensor,
    caps: Tensor,
    starts: Tensor,
    streams: Tensor,
    visits: int,
    max_moves: int,
    threshold: int,
    key: int,
) -> Tensor:
    """[starts, visits]: the visits recorded, in order, then -1.

    A move sets out from the start at a dead end, and where its draw's lower half is under `threshold`.
    """
    visited = starts.new_full((len(starts), visits), -1)
    room, recorded = caps.repeat(len(starts), 1), torch.zeros_like(starts)
    keys, node = draw(key, streams), starts
    walking = indptr[starts + 1] > indptr[starts]
    for move in torch.arange(max_moves, device=starts.device):
        if not walking.any():
            break
        bits = draw(keys, move)
        restarts = ((bits & 0xFFFFFFFF) < threshold) | (indptr[node + 1] == indptr[node])
        node = _moved(indptr, indices, torch.where(restarts, starts, node), bits).clamp(min=0)
        row = (walking & (node != starts)).nonzero().flatten()
        kind = torch.searchsorted(bounds, node[row], right=True) - 1
        has_room = room[row, kind] > 0
        row, kind = row[has_room], kind[has_room]
        visited[row, recorded[row]] = node[row]
        room[row, kind] -= 1
        recorded[row] += 1
        walking &= recorded < visits
    return visited


def most_visited(visited: Tensor, bounds: Tensor, columns: Tensor, table: Tensor) -> None:
    """Fills `table[:, columns[t]:columns[t + 1]]` with type t's nodes, numbered within the type, then -1.

    The most visited node comes first, and among equals the one that was visited first.
    """
    ordered, nodes, slots = visited.sort(1).values, bounds.tolist(), columns.tolist()
    counts = torch.searchsorted(ordered, visited, right=True) - torch.searchsorted(ordered, visited)
    for kind in range(len(nodes) - 1):
        left = counts * ((visited >= nodes[kind]) & (visited < nodes[kind + 1]))
        for slot in range(slots[kind], slots[kind + 1]):
            count, at = left.max(1, keepdim=True)
            node = visited.gather(1, at)
            table[:, slot] = torch.where(count > 0, node - nodes[kind], -1)[:, 0]
            left *= visited != node


def _moved(indptr: Tensor, indices: Tensor, node: Tensor, bits: Tensor) -> Tensor:
    """A uniform neighbour of each node; -1 where it has none or is -1 itself."""
    first = indptr[node.clamp(min=0)]
    degree = indptr[node + 1] - first
    return torch.where(degree > 0, indices[(first + below(bits, degree)) * (degree > 0)], -1)
