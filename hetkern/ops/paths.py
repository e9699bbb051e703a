"""How the meta-paths of one layer lie in stacked tensors. All of it is known on the host."""

from typing import NamedTuple


class Wiring(NamedTuple):
    """Which projected rows each path reads. A table is the projection of one node type; tables are stacked."""

    sizes: tuple[int, ...]  # the rows of each table
    sources: tuple[int, ...]  # for each path, the table of its sources
    destinations: tuple[int, ...]  # for each path, the table whose first rows are its destinations
    num_dst: tuple[int, ...]  # for each path

    @property
    def copies_sources(self) -> bool:
        """Whether the paths' sources, stacked, differ from the tables."""
        return self.sources != tuple(range(len(self.sizes)))


class Group(NamedTuple):
    """The consecutive paths that end in one node type. Their messages are stacked as [paths * nodes, width]."""

    paths: int
    nodes: int
