"""A rank's groups on a training mesh."""

from dataclasses import dataclass

from mpar.comm.group import Group
from mpar.comm.world import World
from mpar.errors import UsageError
from mpar.layout.mesh import Mesh


@dataclass(frozen=True)
class Axes:
    world: Group
    dp: Group
    sharding: Group
    pp: Group
    tp: Group
    tie: Group  # the first and the last stage, on those two

    @property
    def at(self) -> dict[str, int]:
        return {"dp": self.dp.rank, "sharding": self.sharding.rank, "pp": self.pp.rank, "tp": self.tp.rank}


def connect_axes(world: World, mesh: Mesh, tied: bool = False) -> Axes:
    """All ranks call this together. `tied` asks for the group that sums a tied weight across stages."""
    if sorted(mesh.ranks) != list(range(world.size)):
        degrees = " x ".join(f"{axis} {degree}" for axis, degree in zip(mesh.names, mesh.shape, strict=True))
        message = f"the mesh {degrees} needs {len(mesh.ranks)} ranks, and the job has {world.size}"
        raise UsageError(message, everywhere=True)
    everyone = world.group()
    dp, sharding, pp, tp = (world.group(mesh.group(world.rank, axis), axis) for axis in ("dp", "sharding", "pp", "tp"))
    ends = sorted({pp.ranks[0], pp.ranks[-1]})
    return Axes(
        everyone, dp, sharding, pp, tp, world.group(ends if tied and world.rank in ends else [world.rank], "tie")
    )
