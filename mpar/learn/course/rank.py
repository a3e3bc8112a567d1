"""One rank of the grader: `python -m mpar.learn.course.rank FOLDER OUT EXERCISE [ANSWERED ...]`.

It tries every case on the layouts that have this many ranks, and stops after the first that fails. In OUT, the file
`case` says which is being tried, and is gone if all have passed. Each rank leaves its faults in `found-RANK`.
"""

import gc
import json
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import mpar
from mpar.errors import MparError
from mpar.learn.course.exercises import ALONE, BY_NAME, TOGETHER
from mpar.learn.course.package import load

HANG_SECONDS = 10  # for a wait. Ranks that wait for each other are found sooner.
CASE_SECONDS = 20  # for work that takes a right answer less than one


class Endless(BaseException):
    """No `except Exception` of the student's takes it."""


def main(world: mpar.World, folder: Path, out: Path, name: str, *answered: str) -> None:
    """Turns whatever an answer does into findings."""
    from mpar.learn.course.bench import Bench  # NumPy may load only once the cores have been shared out

    bench = Bench(BY_NAME.get(name, TOGETHER), out, world._watchdog)
    world.monitor.watchers.append(bench)
    bench.leave_nothing_to_luck()
    signal.signal(signal.SIGALRM, _on_alarm)
    signal.alarm(CASE_SECONDS)
    try:
        bench.reference = load("the reference", folder, ())  # a name that no answer can import
        world.watch(bench.reference.comm.world, "world")
        return _try_cases(bench, load("course", folder, (name, *answered)))
    except MparError as error:
        bench.find("hang", str(error))
    except BaseException as error:
        bench.find("endless" if isinstance(error, Endless) else "error", _described(error, folder))
    finally:
        (out / f"found-{world.rank}").write_text(json.dumps(bench.found))
    raise MparError("the trial has failed")


def _try_cases(bench: Any, course: Any) -> None:
    from mpar.learn.course.trials.cases import CASES

    gc.freeze()  # so that `held` has little to look through
    world, exercise = course.comm.world, bench.exercise
    layouts = [layout for layout in exercise.layouts if layout.ranks == world.size]
    grids = [course.comm.Grid(layout.tp, layout.pp, "cpu") for layout in layouts]
    for number, layout in enumerate(layouts):
        bench.grid, bench.other_grid = grids[number], grids[number - 1]
        for axis in ("tp", "pp", "dp", "replica"):
            getattr(bench.grid, axis).Set_name(axis)
        # These are the only hints, and they cannot be untrue: what is being tried, and what has passed.
        passed = "\nIt passes every case on one rank." if exercise.layouts[0] == ALONE != layout else ""
        first = ", which is the first case that is tried"  # so nothing about that case need be the cause
        for case, trial in CASES[exercise.name].items():
            if world.rank == 0:
                (bench.out / "case").write_text(f"{layout}\nIt fails with {case}{first}.{passed}")
            signal.alarm(CASE_SECONDS)
            bench.run(bench.reference, *trial)
            bench.run(course, *trial)
            if any(world.allgather(bench.found)):
                return
            passed += f"\nIt passes with {case}."
            first = ""
    if world.rank == 0:
        (bench.out / "case").unlink()


def _on_alarm(*_: Any) -> None:
    raise Endless(f"it is still running after {CASE_SECONDS} s")


def _described(error: BaseException, folder: Path) -> str:
    """With the student's last few lines, or else the line that has raised it."""
    stack = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in stack if Path(frame.filename).parent == folder]
    lines = [f"  {Path(frame.filename).name}:{frame.lineno}: {frame.line}" for frame in own[-4:] or stack[-1:]]
    if not own:
        lines.append("  This is not your line, so look at what your code has returned or left behind.")
    return "\n".join([f"{type(error).__name__}: {error}", *lines])


if __name__ == "__main__":
    with mpar.connect(device="cpu", check=True, hang_timeout=HANG_SECONDS) as joined:
        main(joined, Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
