"""Labels and seeded splits, for the readers that make them."""

import hashlib

import numpy as np

from hetkern.data.files import check_bytes, notice

# The share of training nodes that validate where the data names none, as in HGB's own code.
HELD_OUT = 0.2


def multi_label_rows(count: int, width: int, nodes: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """[count, width] with a 1 for each (node, class), and -1 throughout for a node that has none."""
    check_bytes(f"labels of {width:,} classes", 8 * count * width)
    y = np.full((count, width), -1)
    y[nodes] = 0
    y[nodes, classes] = 1
    return y


def divide(names: np.ndarray, y: np.ndarray, shares: list[float], seed: int = 0) -> np.ndarray:
    """For each node, the part that it falls in: i + 1 for `shares[i]` of each class, and 0 for the rest.

    Nodes are ranked by a hash of their names, so the order of rows does not matter, and new rows move few old ones.
    Every class keeps a node in part 0. Multi-label nodes count as one class.
    """
    digests = b"".join(hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest() for name in names)
    group = y if y.ndim == 1 else np.zeros(len(y), np.int64)
    order = np.lexsort([np.frombuffer(digests, "<u8"), group])
    ranked = group[order]
    first, last = ranked.searchsorted(ranked), ranked.searchsorted(ranked, "right")
    position = (last - np.arange(len(order)) - 0.5) / (last - first)
    ranked_part = (np.cumsum(shares).searchsorted(position) + 1) % (len(shares) + 1)
    ranked_part[first] = 0
    part = np.empty_like(ranked_part)
    part[order] = ranked_part
    return part


def hold_out(
    place: object, train: np.ndarray, y: np.ndarray, names: np.ndarray | None = None, seed: int = 0
) -> list[np.ndarray]:
    """Training and validation nodes, for data that names only the first."""
    part = divide(train if names is None else names[train], y[train], [HELD_OUT], seed)
    notice("%s: no validation set is given, so %d of the %d training nodes validate", place, part.sum(), len(train))
    return [train[part == 0], train[part == 1]]
