"""The attention scores of all the meta-paths of a layer."""

from torch import Tensor

from hetkern.ops.checks import check_tensor
from hetkern.ops.fused import dense_backend, run
from hetkern.ops.paths import Wiring
from hetkern.ops.plain import path_scores as plain

WIDEST_ROW = 2048  # a kernel holds whole rows in registers


def path_scores(
    h: Tensor, att_src: Tensor, att_dst: Tensor, wiring: Wiring, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """What `hetkern.attention` takes, for each path in turn: its sources' rows of h, s_src and s_dst.

    Args:
        h: [rows of all tables, heads, width].
        att_src, att_dst: [paths, heads, width]. A score is the dot product of one with a row of h, head by head.
        wiring: the tables, and which of them each path reads.
        backend: "triton", "cpu" or "torch"; by default the fastest for the tensors' device.

    Returns:
        [sources of all paths, heads, width], [sources of all paths, heads] and [destinations of all paths, heads].
    """
    sizes, paths = wiring.sizes, len(wiring.sources)
    check_tensor("h", h, (sum(sizes), "heads", "width"), att_src.device)
    for name, att in ("att_src", att_src), ("att_dst", att_dst):
        check_tensor(name, att, (paths, *h.shape[1:]), h.device)
    for source, destination, count in zip(*wiring[1:], strict=True):
        if not (0 <= source < len(sizes) and 0 <= destination < len(sizes) and 0 <= count <= sizes[destination]):
            raise IndexError(f"a path reads table {source} and {count} rows of table {destination}, of sizes {sizes}")
    name = dense_backend(backend, h, suits=h.shape[1] * h.shape[2] <= WIDEST_ROW, has_cpu=True)
    h, s_src, s_dst = run("path_scores", name, plain.path_scores, (h.contiguous(), att_src, att_dst), wiring)
    return h, s_src, s_dst
