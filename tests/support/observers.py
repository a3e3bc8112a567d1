"""Observers that interfere with a run, for `run_all`."""

import json
import threading
from pathlib import Path

import numpy as np

from mpar.checkpoint import store
from mpar.trainer import Observer


class HoldTheWriter(Observer):
    """The background save of step 2 may not start writing until step 4 has ended."""

    def run_started(self, trainer):
        self.go, self.original = threading.Event(), store.write_shards

        def held(path, shards):
            assert "checkpoint-2" not in str(path) or self.go.wait(60)
            return self.original(path, shards)

        store.write_shards = held

    def step_finished(self, trainer, metrics):
        if metrics["step"] == 4:
            self.go.set()

    def run_finished(self, trainer):
        store.write_shards = self.original


class LateCounter(Observer):
    """Starts Adam's counter at a number that fits no 16-bit type."""

    def run_started(self, trainer):
        trainer.optimizer.updates = trainer.optimizer.updates or 2047


class OverflowOnOneRank(Observer):
    def gradients_ready(self, trainer, batches):
        if batches[0].step == 3 and trainer.world.rank == trainer.world.size - 1:
            trainer.optimizer.shards("grad")[0].data[...] = np.inf


def _on_second_tp_rank(trainer):
    return [bucket for bucket in trainer.optimizer.buckets if "tp" in bucket.copies.axes and trainer.axes.tp.rank == 1]


class DriftingGradients(Observer):
    def run_started(self, trainer):
        finish = trainer.optimizer.reducer.finish

        def finish_and_drift():
            finish()
            for bucket in _on_second_tp_rank(trainer):
                bucket.grad *= 2

        trainer.optimizer.reducer.finish = finish_and_drift


class DriftingWeights(Observer):
    def step_finished(self, trainer, metrics):
        for bucket in _on_second_tp_rank(trainer) * (metrics["step"] == 1):
            bucket.master *= 1.25


class DriftingMoments(Observer):
    def step_finished(self, trainer, metrics):
        for bucket in _on_second_tp_rank(trainer) * (metrics["step"] == 1):
            for moment in bucket.state.values():
                moment *= 1.25


class Crashes(Observer):
    def step_finished(self, trainer, metrics):
        if trainer.world.rank == trainer.world.size - 1:
            raise ZeroDivisionError("planted")


class WholeBuffers(Observer):
    """Notes the units of the buckets whose whole weights and gradients exist, at each observed layer."""

    def run_started(self, trainer):
        self.buckets, self.seen = trainer.optimizer.buckets, {}

    def _note(self, when):
        self.seen[when] = {
            what: sorted({b.layout.units for b in self.buckets if getattr(b, what) is not None})
            for what in ("data", "grad")
        }

    def see(self, batch, activation):
        self._note(activation.name)

    def step_finished(self, trainer, metrics):
        self._note("between steps")
        if trainer.world.rank == 0:
            (Path(trainer.job.options.output_dir) / "whole.json").write_text(json.dumps(self.seen))
