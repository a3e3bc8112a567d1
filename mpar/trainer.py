"""Build, then the step, then the loop. Start reading here."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.axes import connect_axes
from mpar.comm.group import Group
from mpar.comm.world import World
from mpar.data.datasets import Dataset
from mpar.data.sampler import NO_SAMPLE, Sampler, sample_order
from mpar.errors import MparError
from mpar.job.job import Job
from mpar.kernels.choice import fastest_ops
from mpar.layout.mesh import replica_index
from mpar.models.families import build_layers
from mpar.nn import Context, MicroBatch
from mpar.ops import Ops
from mpar.ops.exact import ExactOps
from mpar.optim.schedule import LossScale, learning_rate
from mpar.optim.zero import ZeroAdamW
from mpar.pipeline.link import Link
from mpar.pipeline.runner import Pipeline


@dataclass
class Progress:
    """With the optimizer's state, all that a run has to remember. None of it belongs to a rank."""

    step: int = 0
    samples: int = 0
    loss_scale: LossScale | None = None


class Observer:
    """Logs, checkpoints, golden packs and checks all attach to a run as one of these, on every rank."""

    def run_started(self, trainer: "Trainer") -> None: ...

    def see(self, batch: MicroBatch, name: str, array: Array) -> None:
        """An activation or its gradient. The array may be overwritten later."""

    def gradients_ready(self, trainer: "Trainer", batches: Sequence[MicroBatch]) -> None:
        """After the reduction and before clipping."""

    def step_finished(self, trainer: "Trainer", metrics: dict[str, Any]) -> None: ...

    def run_finished(self, trainer: "Trainer") -> None: ...


def choose_ops(job: Job, world: World) -> Ops:
    if job.options.exact:
        return ExactOps(job.global_batch, job.seq_len, world.device.xp)
    if job.options.fused_kernels:
        return fastest_ops(world, job.dtype, job.grad_dtype)
    return Ops(job.dtype, world.device.xp)


class Trainer:
    def __init__(self, world: World, job: Job, data: Dataset, eval_data: Dataset | None = None) -> None:
        options = job.options
        self.world, self.job, self.data, self.eval_data = world, job, data, eval_data
        self.span = world.monitor.span
        began = time.perf_counter()
        self.axes = axes = connect_axes(world, job.mesh, tied=bool(job.tied_across_stages))
        self.connect_seconds = time.perf_counter() - began

        self.ops = ops = choose_ops(job, world)
        ep = axes.dp if options.use_moe else Group()
        ctx = Context(ops, axes.tp, ep, options.sequence_parallel, options.dropout, options.seed)
        parts = {
            part: build_layers(
                job.model, ctx, blocks, recompute=options.recompute, balance=options.router_aux_loss_coef
            )
            for part, blocks in job.parts_of(axes.pp.rank).items()
        }
        self.layers = [layer for layers in parts.values() for layer in layers]
        self.optimizer = ZeroAdamW(self.layers, job.buckets(axes.at), job.size, axes, ops, job.features.optimizer)
        self.pipeline = Pipeline(parts, len(job.parts), Link(axes.pp, axes.tp, ops, job.features.link))
        self.steps = job.schedule()[axes.pp.rank]
        replica = replica_index(job.mesh, world.rank)
        self.sampler = Sampler(job.seq_len, job.micro_batch, replica, job.degrees.replicas, job.pad_to)

        self.progress = Progress(loss_scale=LossScale() if job.dtype == np.float16 else None)
        self.last_step = min(options.max_steps, options.stop_after or options.max_steps)  # an observer may lower it
        self.observers: list[Observer] = []

    def step(self) -> dict[str, Any]:
        job, options, optimizer, progress = self.job, self.job.options, self.optimizer, self.progress
        step, began = progress.step + 1, time.perf_counter()

        loss = self.ops.xp.zeros(1, np.float64)
        ids = sample_order(
            progress.samples, job.global_batch, len(self.data), options.seed if options.shuffle else None
        )
        batches = self.sampler.micro_batches(self.data, ids, step, loss)
        scale = progress.loss_scale.value if progress.loss_scale else 1.0
        scale *= job.micro_batches if job.features.delay_scale else 1
        for batch in batches:
            batch.grad_scale, batch.observe = scale, partial(self._show, batch)

        self.pipeline.run(self.steps, batches, optimizer.reducer)  # forward and backward
        with self.span("reduce"):
            optimizer.reduce()
        for observer in self.observers:
            observer.gradients_ready(self, batches)
        loss = self._total(loss, "sum the loss")

        rate = learning_rate(  # as in transformers, a step that float16 skips does not move the schedule on
            optimizer.updates + 1, job.learning_rate, options.lr_scheduler_type, options.warmup_steps, options.max_steps
        )
        with self.span("optimizer"):
            with self.span("optimizer/norm"):
                norm = optimizer.grad_norm() / scale
            finite = math.isfinite(norm) and math.isfinite(loss)  # the same on every rank, so all skip or none
            if finite:
                optimizer.update(rate, norm, scale)
            elif not progress.loss_scale or not math.isfinite(loss):
                message = f"step {step} has loss {loss} and gradient norm {norm}; --check finds where that began"
                raise MparError(message, everywhere=True)
            optimizer.clear_grads()

        progress.step, progress.samples = step, progress.samples + job.global_batch
        seconds, tokens = time.perf_counter() - began, int(self.data.sizes(ids)[:, 0].sum())
        metrics: dict[str, Any] = {
            "step": step,
            "loss": loss,
            "grad_norm": norm if finite else None,
            "learning_rate": rate,
        }
        metrics |= {"seconds": seconds, "tokens": tokens, "tokens_per_second": tokens / seconds}
        if progress.loss_scale:
            metrics |= {"loss_scale": progress.loss_scale.value, "skipped": not finite}
            progress.loss_scale.update(overflow=not finite)
        return metrics

    def evaluate(self, data: Dataset) -> float:
        """The mean loss over the targets of `data`, without dropout."""
        size, samples = self.job.global_batch, min(len(data), self.job.options.max_eval_samples or len(data))
        steps, total, targets = self.job.schedule("forward")[self.axes.pp.rank], 0.0, 0
        for first in range(0, samples, size):
            ids, loss = np.arange(first, first + size), self.ops.xp.zeros(1, np.float64)
            batches = self.sampler.micro_batches(data, np.where(ids < samples, ids, NO_SAMPLE), 0, loss)
            for batch in batches:
                batch.training = False
            self.pipeline.run(steps, batches)
            total += self._total(loss, "sum the evaluation loss") * batches[0].target_count
            targets += batches[0].target_count
        return total / max(targets, 1)

    def train(self) -> None:
        options = self.job.options
        for observer in self.observers:
            observer.run_started(self)
        with np.errstate(all="ignore"):  # overflow is routine in a sigmoid, and anywhere else the norm shows it
            while self.progress.step < self.last_step:
                with self.span("step", step=self.progress.step + 1):
                    metrics = self.step()
                step = self.progress.step
                if self.eval_data and (step == options.max_steps or step % (options.eval_steps or math.inf) == 0):
                    with self.span("evaluate"):
                        metrics["eval_loss"] = self.evaluate(self.eval_data)
                for observer in self.observers:
                    observer.step_finished(self, metrics)
        for observer in self.observers:
            observer.run_finished(self)

    def _total(self, loss: Array, why: str) -> float:
        """Only some ranks have a part of the loss. The others add zero, and so all learn it."""
        return float(self.axes.world.read(self.axes.world.all_reduce(loss, why=why))[0])

    def _show(self, batch: MicroBatch, name: str, array: Array) -> None:
        for observer in self.observers:
            observer.see(batch, name, array)
