"""mpar: the reference implementation of hybrid-parallel transformer training.

Importing it starts no MPI, touches no GPU and loads no NumPy: the names below are imported on first use.
docs/api.md describes them.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from mpar.comm.group import Group as Group
    from mpar.dtensor.context import DistributedContext as DistributedContext
    from mpar.dtensor.placement import Placement as Placement
    from mpar.dtensor.reshard import reshard as reshard
    from mpar.dtensor.split import Split as Split
    from mpar.errors import MparError as MparError
    from mpar.errors import UsageError as UsageError
    from mpar.launch.start import connect as connect
    from mpar.launch.world import World as World
    from mpar.layout.blocks import Shard as Shard
    from mpar.layout.mesh import Mesh as Mesh
    from mpar.models.families import family as family

_HOMES = {
    "DistributedContext": "dtensor.context",
    "Group": "comm.group",
    "Mesh": "layout.mesh",
    "MparError": "errors",
    "Placement": "dtensor.placement",
    "Shard": "layout.blocks",
    "Split": "dtensor.split",
    "UsageError": "errors",
    "World": "launch.world",
    "connect": "launch.start",
    "family": "models.families",
    "reshard": "dtensor.reshard",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("nn", "optim", "train"):
        return importlib.import_module(f"mpar.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mpar' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mpar.{_HOMES[name]}"), name)
