"""When a run saves, what it keeps, and stopping on a scheduler's notice."""

import signal
import threading
from pathlib import Path
from typing import Any

import numpy as np

from mpar.checkpoint import store
from mpar.checkpoint.index import Index, complete_steps, step_folders
from mpar.checkpoint.training import files_to_save
from mpar.run.resume import run_record
from mpar.run.setup import Run
from mpar.trainer import Observer, Trainer

NOTICES = (signal.SIGUSR1, signal.SIGTERM)
VOTE = "vote on stopping, and on a save in progress"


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
                self.commit()
                if due:
                    self._begin(trainer)
                if not self.options.use_async_save or step == trainer.last_step:
                    self.commit()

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

    def commit(self) -> None:
        """Complete the save that is under way, if there is one."""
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
