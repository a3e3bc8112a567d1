"""When a run saves, what it keeps, and stopping on a scheduler's notice."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

import numpy as np

from mpar.checkpoint import store
from mpar.checkpoint.index import Index, complete_steps, read_document, step_folders
from mpar.checkpoint.training import files_to_save
from mpar.comm.values import broadcast_json, together
from mpar.errors import UsageError
from mpar.run.resume import run_record
from mpar.run.setup import Run
from mpar.trainer import Observer, Trainer

NOTICES = (signal.SIGUSR1, signal.SIGTERM)
VOTE = "vote on stopping, and on a save in progress"


def claim_output_dir(run: Run) -> Path:
    """Make the folder. Another run's checkpoints in it are an error, unless the user asked to remove them."""
    world, options = run.trainer.world, run.trainer.job.options
    with together(world.host, "choose the output folder"):
        name = options.output_dir or (str(_new_folder(Path("runs"))) if world.rank == 0 else None)
    folder = Path(options.output_dir or broadcast_json(world.host, name, 0, why="name the output folder")).expanduser()
    with together(world.host, "look into the output folder"):
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise UsageError(f"{folder} is not writable")
        theirs = [
            path
            for step, path in step_folders(folder).items()
            if step in complete_steps(folder) and not _is_ours(path, run)
        ]
        if theirs and not options.overwrite_output_dir:
            raise UsageError(
                f"{folder} holds another run's {theirs[-1].name}. Continue that run with --resume, choose "
                "another --output_dir, or remove its checkpoints with --overwrite_output_dir"
            )
    with together(world.host, "clear the output folder"):
        for path in theirs:
            store.remove(path)
    return folder


def _is_ours(checkpoint: Path, run: Run) -> bool:
    try:
        return bool(read_document(checkpoint).get("run_id") == run.run_id)
    except UsageError:  # a damaged one must not keep a run from going on from the one before
        return run.resume is not None and run.resume.folder.parent.resolve() == checkpoint.parent.resolve()


def _new_folder(parent: Path) -> Path:
    parent.mkdir(exist_ok=True)
    number = max((int(path.name) for path in parent.iterdir() if path.name.isdecimal()), default=0)
    while True:
        number += 1
        try:
            (parent / f"{number:03}").mkdir()
            return parent / f"{number:03}"
        except FileExistsError:  # another job got there first
            continue


class Saver(Observer):
    def __init__(self, run: Run, output_dir: Path) -> None:
        self.run, self.output_dir, self.options = run, output_dir, run.trainer.job.options
        self.noticed = False
        self.saved: Path | None = None  # the newest complete checkpoint that this job wrote
        self._pending: store.Save | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def run_started(self, trainer: Trainer) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {notice: signal.signal(notice, self._notice) for notice in NOTICES}

    def _notice(self, number: int, frame: object) -> None:
        self.noticed = True

    def step_finished(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        step, every = trainer.progress.step, self.options.save_steps
        # A signal may reach one rank only, and the writers finish at different times.
        votes = np.array([self.noticed, self._pending is not None and self._pending.busy], np.int32)
        stop, busy = trainer.world.host.all_reduce(votes, op="max", why=VOTE)
        if stop:
            trainer.last_step = step
        due = every != 0 and (step == trainer.last_step or (every is not None and step % every == 0))
        if due or (self._pending and not busy):
            with trainer.span("save"):
                self._commit()
                if due:
                    self._begin(trainer)
                if not self.options.use_async_save or step == trainer.last_step:
                    self._commit()

    def run_finished(self, trainer: Trainer) -> None:
        for notice, handler in self._handlers.items():
            signal.signal(notice, signal.SIG_IGN if self.noticed else handler)  # a notice may be sent twice

    def _begin(self, trainer: Trainer) -> None:
        options = self.options
        trainer.world.monitor.drain()
        degrees = trainer.job.degrees._asdict()
        self._pending = store.Save(
            trainer.world.host,
            self.output_dir / f"checkpoint-{trainer.progress.step}",
            files_to_save(trainer.optimizer, degrees, moe=options.use_moe, sharded_model=options.save_sharded_model),
            Index(run=run_record(trainer, self.run.run_id, self.run.absolute_paths())),
            extras=self.run.tokenizer.files,
            background=options.use_async_save and trainer.progress.step < trainer.last_step,
        )

    def _commit(self) -> None:
        save, self._pending = self._pending, None
        if save is None:
            return
        save.commit()
        self.saved = save.folder
        if save.leads and self.options.save_total_limit:  # only now that the new one is safe
            step = save.index.run["step"]
            oldest_kept = [n for n in complete_steps(self.output_dir) if n <= step][-self.options.save_total_limit :][0]
            for number, folder in step_folders(self.output_dir).items():
                if number < oldest_kept:
                    store.remove(folder)
