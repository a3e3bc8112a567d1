"""A job's costs for any of its ranks, put together from dry runs of its units and buckets."""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from mpar.job.dry.optimizer import BucketCost, OptimizerCost, optimizer_cost, passing_bytes
from mpar.job.dry.units import UnitCost, unit_costs
from mpar.job.job import Job, make_job
from mpar.job.options import Options
from mpar.layout.mesh import AXES
from mpar.layout.params import PerAxis
from mpar.pipeline.schedule import compute_order

ORIGIN = dict.fromkeys((*AXES, "cp"), 0)


class Footprint(NamedTuple):
    """Bytes on a rank's device. The first three last the whole run; `activations` is the peak of all else."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def persistent(self) -> int:
        return self.weights + self.gradients + self.optimizer


class DryRun:
    """It remembers what it has run, and may be asked about any layout of one model and one set of options."""

    def __init__(self, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu
        self._units: dict[Hashable, list[UnitCost]] = {}
        self._buckets: dict[Hashable, BucketCost] = {}
        self._last: tuple[Job, PerAxis, OptimizerCost] | None = None

    def units(self, job: Job, at: PerAxis) -> list[UnitCost]:
        """Of the whole model."""
        context = (job.degrees.cp, at.get("cp", 0), job.options.cp_mode)
        experts = (job.degrees.ep, job.spread.degree, len(job.experts_at(at)))
        key = (job.micro_batch, job.degrees.tp, at["tp"], context, experts)
        if key not in self._units:
            self._units[key] = unit_costs(job, at, self.on_gpu)
        return self._units[key]

    def chunks(self, job: Job, at: PerAxis) -> dict[int, list[UnitCost]]:
        """The units of the rank's stage."""
        units = self.units(job, at)
        return {chunk: units[indices.start : indices.stop] for chunk, indices in job.units_on(at["pp"]).items()}

    def optimizer(self, job: Job, at: PerAxis) -> OptimizerCost:
        if self._last is None or self._last[0] is not job or self._last[1] != at:  # it is asked twice in a row
            self._last = (job, at, optimizer_cost(job, at, self._buckets))
        return self._last[2]

    def footprint(self, job: Job, at: PerAxis) -> Footprint:
        cost = self.optimizer(job, at)
        state = 0 if job.options.offload_optimizer else cost.state
        return Footprint(cost.weights, cost.gradients, state, self.peak_activations(job, at))

    def peak_activations(self, job: Job, at: PerAxis) -> int:
        """Follows the stage's schedule, in which each forward adds what it saves and each backward lets go of it."""
        saved, forward_peak, backward_peak = {}, {}, {}
        for chunk, units in self.chunks(job, at).items():
            saved[chunk] = forward_peak[chunk] = backward_peak[chunk] = 0
            passing = passing_bytes(job, at, job.units_on(at["pp"])[chunk])
            for unit, extra in zip(units, passing, strict=True):  # each runs on top of what those before it have saved
                forward_peak[chunk] = max(forward_peak[chunk], saved[chunk] + unit.forward_peak + extra.forward)
                backward_peak[chunk] = max(backward_peak[chunk], saved[chunk] + unit.backward_peak + extra.backward)
                saved[chunk] += unit.saved

        held = peak = 0
        for work in compute_order(str(job.options.schedule), at["pp"], job.degrees.pp, len(saved), job.micro_batches):
            if work.backward:
                held -= saved[work.chunk]
                peak = max(peak, held + backward_peak[work.chunk])
            else:
                peak = max(peak, held + forward_peak[work.chunk])
                held += saved[work.chunk]
        return peak


def one_sequence(job: Job) -> list[UnitCost]:
    """The model's own costs for one sequence, on one rank and with nothing recomputed."""
    options = replace(Options(), seq_len=job.seq_len, global_batch_size=1)
    return unit_costs(make_job(options, job.model, ranks=1), ORIGIN, on_gpu=True)


def flops_per_token(job: Job) -> float:
    return sum(unit.flops for unit in one_sequence(job)) / job.seq_len
