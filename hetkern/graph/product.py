"""The product of two relations, before it is stored."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hetkern.graph.csr import Csr
from hetkern.graph.indexing import offsets, pair_keys, sorted_keys


@dataclass(eq=False)
class Product:
    """Joins each destination to the sources of each of its middle nodes. Each way through one is an instance.

    Attributes:
        left: the middle nodes of each destination.
        right: the sources of each middle node.
        distinct: a pair is one edge, however many instances join it. Neither factor then repeats a pair.
        mirrored: a promise that each factor is the other's transpose.
    """

    left: Csr
    right: Csr
    distinct: bool
    mirrored: bool = False

    @property
    def device(self) -> torch.device:
        return self.left.indptr.device

    @cached_property
    def by_middle(self) -> Csr:
        """The destinations of each middle node."""
        return self.right if self.mirrored else self.left.transposed()

    @cached_property
    def destinations(self) -> Tensor:
        """int64: the number of destinations of each middle node."""
        return self.sources if self.mirrored else self.left.indices.bincount(minlength=self.right.num_rows)

    @cached_property
    def sources(self) -> Tensor:
        """int64: the number of sources of each middle node."""
        return self.right.indptr.diff()

    @cached_property
    def sizes(self) -> Tensor:
        """int64: the number of instances through each middle node."""
        return self.destinations * self.sources

    @cached_property
    def instances(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def overlaps(self) -> bool:
        """Whether two middle nodes may join one pair that must be stored once."""
        if not self.distinct or not self.instances:
            return False
        if len(self.left.indices) <= self.left.num_rows and int(self.left.indptr.diff().max()) == 1:
            return False
        if self.mirrored or len(self.right.indices) > self.right.num_columns:
            return True
        return bool((sorted_keys(self.right.indices).diff() == 0).any())

    def reaches(self, own: Tensor) -> Tensor:
        """bool [destinations]: whether each is joined to its source in the int64 `own`."""
        rows, reached = self.left.rows(), torch.zeros_like(own, dtype=torch.bool)
        if self.instances:
            held = sorted_keys(pair_keys(self.right.rows(), self.right.indices))
            wanted = pair_keys(self.left.indices, own[rows])
            reached[rows[held[torch.searchsorted(held, wanted).clamp_(max=len(held) - 1)] == wanted]] = True
        return reached

    def with_edges(self, dst: Tensor, src: Tensor) -> "Product":
        """This product and some pairs that it lacks, each through a middle node of its own. `dst` must rise.

        The pairs of a mirrored product must be loops.
        """
        if not len(dst):
            return self
        middles = self.right.num_rows + len(dst)
        added = torch.arange(self.right.num_rows, middles, dtype=torch.int32, device=self.device)
        rows, columns = torch.cat([self.left.rows(), dst.int()]), torch.cat([self.left.indices, added])
        indptr = offsets(torch.cat([self.sources, torch.ones_like(dst)]))
        right = Csr(indptr, torch.cat([self.right.indices, src.int()]), self.right.num_columns)
        joined = Product(Csr.of(rows, columns, self.left.num_rows, middles), right, self.distinct, self.mirrored)
        joined.overlaps = self.overlaps
        return joined
