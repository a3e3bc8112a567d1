"""Many training runs in one launch, each on the first ranks of the job. Launching is most of a small run's time."""

import json
import pickle
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import launch


@dataclass
class Result:
    folder: Path
    tensors: dict = field(default_factory=dict)  # whole: step 1's gradients, and the last weights and moments
    ranks: list = field(default_factory=list)  # for each rank, what `Probe` saw

    @property
    def metrics(self):
        return launch.metrics(self.folder)

    @property
    def summary(self):
        return launch.summary(self.folder)

    @property
    def digest(self):
        return self.summary["digest"]

    def calls(self, rank=0, step=2, **wanted):
        events = self.ranks[rank]["events"].get(step, [])
        return [e for e in events if e["event"] == "start" and all(e[key] == value for key, value in wanted.items())]


def run_all(folder, runs, env=None, timeout=600):
    """`runs` maps a name to its options, with `ranks` and optionally `observer` ("module:Class") among them."""
    plan = [
        {"output_dir": str(folder / str(number)), "save_steps": 0, **options}
        for number, options in enumerate(runs.values())
    ]
    folder.mkdir(exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(plan, default=str))
    ranks = max(options["ranks"] for options in plan)
    launch.python(ranks, "-m", "tests.support.runs", folder, env=env, timeout=timeout)
    results = {}
    for number, (name, options) in enumerate(zip(runs, plan, strict=True)):
        seen = [pickle.loads((folder / f"{number}.{rank}.pickle").read_bytes()) for rank in range(options["ranks"])]
        results[name] = Result(Path(options["output_dir"]), seen[0].pop("tensors"), seen)
    return results


def main(folder):
    from mpar.launch import join

    crowded = join().monitor.crowded
    import pkgutil

    from mpi4py import MPI

    from mpar.comm.world import World
    from mpar.train import read_flags, train
    from tests.support.probe import Probe

    everyone = MPI.COMM_WORLD
    for number, options in enumerate(json.loads((folder / "plan.json").read_text())):
        ranks, observer = options.pop("ranks"), options.pop("observer", None)
        if everyone.rank < ranks:
            with World(everyone.Create_group(everyone.group.Incl(range(ranks))), everyone.rank, crowded) as world:
                world.say(f"=== {ranks} ranks: {options}")
                probe = Probe()
                extra = [pkgutil.resolve_name(observer)()] if observer else []
                train(world, read_flags(launch.flags(**options)), [*extra, probe])
                (folder / f"{number}.{world.rank}.pickle").write_bytes(pickle.dumps(probe.seen))
        request = everyone.Ibarrier()
        while not request.Test():
            time.sleep(0.005)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
