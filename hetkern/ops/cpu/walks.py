"""Random walks in threaded C++. `hetkern.ops.plain.walks` says what they compute."""

import torch
from torch import Tensor


def uniform_walks(indptr: Tensor, indices: Tensor, starts: Tensor, length: int, key: int) -> Tensor:
    walks = starts.new_empty(len(starts), length)
    torch.ops.hetkern_cpu.uniform_walks(indptr, indices, starts, key, walks)
    return walks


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
    visited = starts.new_empty(len(starts), visits)
    graph = indptr, indices, bounds
    torch.ops.hetkern_cpu.restart_walks(*graph, caps, starts, streams, max_moves, threshold, key, visited)
    return visited


def most_visited(visited: Tensor, bounds: Tensor, columns: Tensor, table: Tensor) -> None:
    torch.ops.hetkern_cpu.most_visited(visited, bounds, columns, table)
