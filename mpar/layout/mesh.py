"""A mesh is a list of ranks, reshaped. A group along an axis is the ranks that agree on the others.

order (dp, sharding, pp, tp), degrees (1, 2, 2, 2):

                 sharding 0       sharding 1
                 tp 0  tp 1       tp 0  tp 1
        pp 0       0     1          4     5
        pp 1       2     3          6     7

A job with context parallelism has a fifth axis, cp.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpar.errors import UsageError

AXES = ("dp", "sharding", "pp", "tp")


class Mesh:
    """Ranks on a grid with named axes. The ranks may be any part of the world, in any order."""

    def __init__(self, ranks: Any, names: Sequence[str] | None = None) -> None:
        self.grid = np.array(ranks, dtype=np.int64)
        self.shape: tuple[int, ...] = self.grid.shape
        self.names = tuple(names) if names is not None else tuple(f"axis{i}" for i in range(self.grid.ndim))
        self.ranks: tuple[int, ...] = tuple(self.grid.ravel().tolist())
        if not self.ranks or min(self.ranks) < 0 or len(set(self.ranks)) != len(self.ranks):
            raise UsageError(f"a mesh needs distinct ranks, from 0 up; got {list(self.ranks)}")
        if not len(set(self.names)) == len(self.names) == self.grid.ndim:
            raise UsageError(f"a mesh of shape {self.shape} needs {self.grid.ndim} distinct axis names")
        self._coords = dict(zip(self.ranks, np.ndindex(self.shape), strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and (self.shape, self.ranks) == (other.shape, other.ranks)

    def __hash__(self) -> int:
        return hash((self.shape, self.ranks))

    def __repr__(self) -> str:
        return f"Mesh({self.grid.tolist()}, {self.names})"

    def __contains__(self, rank: int) -> bool:
        return rank in self._coords

    def degree(self, axis: str) -> int:
        return self.shape[self.names.index(axis)]

    def coords(self, rank: int) -> dict[str, int]:
        return dict(zip(self.names, self._coords[rank], strict=True))

    def rank_at(self, at: Mapping[str, int]) -> int:
        return int(self.grid[tuple(at[axis] for axis in self.names)])

    def group(self, rank: int, *axes: str) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in mesh order."""
        index = tuple(slice(None) if name in axes else at for name, at in self.coords(rank).items())
        return tuple(self.grid[index].ravel().tolist())

    def groups(self, axis: str) -> list[tuple[int, ...]]:
        return sorted({self.group(rank, axis) for rank in self.ranks})


def default_order(tp: int, sharding: int, moe: bool) -> tuple[str, ...]:
    """The last axis gets neighbouring ranks, so the axis with the most traffic goes there."""
    if moe:
        return ("sharding", "pp", "dp", "tp")
    if tp == 1 and sharding == 1:
        return ("pp", "dp", "sharding", "tp")
    return AXES


def training_mesh(degrees: Mapping[str, int], order: Sequence[str]) -> Mesh:
    """An axis that `degrees` leaves out has one rank."""
    shape = [degrees.get(axis, 1) for axis in order]
    for axis, degree in zip(order, shape, strict=True):
        if degree < 1:
            raise UsageError(f"the {axis} degree is {degree}: the job has too few ranks for the other degrees")
    return Mesh(np.arange(np.prod(shape)).reshape(shape), order)


def replica_index(mesh: Mesh, rank: int) -> int:
    """Which share of the batch a rank trains on. Sharding ranks are data replicas too."""
    at = mesh.coords(rank)
    return at["dp"] * mesh.degree("sharding") + at["sharding"]
