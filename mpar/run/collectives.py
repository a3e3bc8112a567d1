"""`--collectives FILE.py` in a run: loading the file, and saying which of its functions the run did not try."""

from pathlib import Path

from mpar.comm.values import all_gather_json, together
from mpar.job.describe import labelled
from mpar.launch.world import World
from mpar.sources.user_code import run_file
from mpar.trainer import Observer, Trainer


def use_own_collectives(world: World, path: Path) -> str:
    """Returns a notice."""
    own = world.monitor.own_collectives
    with together(world.host, "load the collectives"):
        own.load(vars(run_file(path, path.read_bytes(), "mpar_user_collectives")), str(path))
    world.end_deadlocks_at_once()
    if world.size == 1:
        return "--collectives has no effect on one rank"
    return f"{path} replaces {', '.join(own.functions)}"


class UncalledCollectives(Observer):
    """A right digest says nothing about a function that never ran."""

    def run_finished(self, trainer: Trainer) -> None:
        world = trainer.world
        own = world.monitor.own_collectives
        by_rank = all_gather_json(world.host, sorted(own.called), why="list the collectives that were called")
        called = set().union(*by_rank)
        if uncalled := [kind for kind in own.functions if kind not in called]:
            world.say(labelled({}, notices=[f"training on this layout never called your {', '.join(uncalled)}"]))
