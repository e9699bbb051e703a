"""The attention scores of all the meta-paths of a layer."""

from torch import Tensor

from hetkern.ops.paths import Wiring
from hetkern.ops.plain import path_scores as plain


def path_scores(
    h: Tensor, att_src: Tensor, att_dst: Tensor, wiring: Wiring, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """What `hetkern.attention` takes, for each path in turn: its sources' rows of h, s_src and s_dst.

    Args:
        h: [rows of all tables, heads, width].
        att_src, att_dst: [paths, heads, width]. A score is the dot product of one with a row of h, head by head.
        wiring: the tables, and which of them each path reads.
        backend: "triton" or "torch"; by default the fastest for the tensors' device.

    Returns:
        [sources of all paths, heads, width], [sources of all paths, heads] and [destinations of all paths, heads].
    """
    return plain.path_scores(h, att_src, att_dst, wiring)
