"""Train a transformer on the ranks that an MPI launcher started, or alone as one rank.

mpirun -n 8 python -m mpar.train
mpirun -n 4 python -m mpar.train --model openai-community/gpt2 --tp 2 --pp 2 --data book.txt
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from mpar.comm import launch
from mpar.comm.signals import stop_request
from mpar.comm.watchdog import HANG_TIMEOUT
from mpar.errors import EXPECTED, MparError
from mpar.files.text import user_path
from mpar.job.flags import Given, add_options, given_options
from mpar.terminal.cli import Parser, run_command, wants_help

if TYPE_CHECKING:  # NumPy may load only after `launch.join` has shared out the cores, hence the late imports
    from mpar.checkpoint.lock import FolderLocks
    from mpar.comm.world import World
    from mpar.trainer import Observer

WRITTEN_FOLDERS = ("output_dir", "golden", "trace")


def read_flags(argv: Sequence[str] | None) -> Given:
    parser = Parser("mpar train", __doc__)
    add_options(parser)
    return given_options(parser.parse(argv))


def hang_timeout_in(read: Callable[[], Given]) -> float:
    """Starting MPI has a deadline too. A mistake in the flags is left for the ranks to report together."""
    with suppress(*EXPECTED):
        return float(read().values.get("hang_timeout", HANG_TIMEOUT))
    return HANG_TIMEOUT


def train(world: "World", given: Given, extra: Sequence["Observer"] = (), keep_output: bool = True) -> None:
    """Without `keep_output` there is no output folder: no metrics, summary or checkpoint."""
    from mpar.checkpoint.lock import FolderLocks

    with stop_request.listening() if keep_output else nullcontext(), FolderLocks(world.host) as locks:
        _train(world, given, locks, extra, keep_output)


def _train(world: "World", given: Given, locks: "FolderLocks", extra: Sequence["Observer"], keep_output: bool) -> None:
    from mpar.comm.values import together
    from mpar.job.describe import job_lines
    from mpar.run.checks import NumberChecker
    from mpar.run.console import Console
    from mpar.run.output import claim_output_dir, writable_folder
    from mpar.run.records import Records, TensorBoard, complete_records
    from mpar.run.saver import Saver
    from mpar.run.setup import set_up
    from mpar.run.timers import Timers
    from mpar.terminal.tables import size_text

    folders = [user_path(given.values[name]) for name in WRITTEN_FOLDERS if name in given.values]
    locks.take(*folders)  # before anything is read from them; those that are still to be made are taken later
    run = set_up(world, given)
    trainer, options, observers = run.trainer, run.trainer.job.options, run.trainer.observers
    if trainer.progress.step >= trainer.last_step:
        world.say(
            f"nothing to do: the checkpoint is at step {trainer.progress.step}, and the run ends at {trainer.last_step}"
        )
        complete_records(run, locks)
        return
    timers = None
    with together(world.host, "attach the observers"):
        for name in filter(None, (options.trace, options.logging_dir if world.rank == 0 else None)):
            writable_folder(user_path(name))
        if trainer.job.features.timers or options.enable_optimizer_timer:
            timers = Timers(world.device, trainer.job.features.timers, options.enable_optimizer_timer)
            observers.append(timers)
        if options.check:
            observers.append(NumberChecker(trainer))
        if options.logging_dir and world.rank == 0:
            observers.append(TensorBoard(options.logging_dir))
    if options.golden:
        from mpar.run.recorder import PackWriter

        observers.append(pack := PackWriter(trainer, user_path(options.golden), run.tokenizer.files))
        world.say(f"pack    {pack.folder}: about {size_text(pack.nbytes)} for {trainer.last_step} step(s)")
    locks.take(*folders)
    # Only now, when nothing else can refuse the command, may anything of an earlier run be removed.
    saver = Saver(run, claim_output_dir(run, locks)) if keep_output else None
    for folder in sorted(locks.unlockable):
        run.notices.append(f"the file system of {folder} has no locks, so nothing keeps a second job out of it")
    if options.trace:
        from mpar.trace import record

        lines = job_lines(trainer.job)
        record(
            world, options.trace, title=f"{lines['layout']}\n{lines['model']}; {lines['batch']}", mesh=trainer.job.mesh
        )
    observers += extra
    if world.rank == 0:
        observers.append(Console(run))
    if saver:  # a step's line is written before its checkpoint, so that a resumed run never lacks one
        observers += [Records(saver, timers), saver]
    try:
        trainer.train()
    except MparError as error:
        if saver and error.everywhere:  # the last checkpoint before a divergence is the one that is wanted
            saver.commit()
        raise


def main(argv: Sequence[str] | None = None) -> int:
    if wants_help(argv):
        read_flags(["--help"])
    with stop_request.listening(), launch.join(hang_timeout_in(lambda: read_flags(argv))) as world:
        from mpar.comm.values import together

        with together(world.host, "read the flags"):
            given = read_flags(argv)
        train(world, given)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
