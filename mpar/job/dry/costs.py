"""A job's costs for any of its ranks, put together from dry runs of its units and buckets."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from mpar.job.dry.lengths import costs_at_any_length, lengths_to_run
from mpar.job.dry.optimizer import BucketCost, OptimizerCost, Passing, optimizer_cost, passing_bytes
from mpar.job.dry.units import UnitCost
from mpar.job.job import Job
from mpar.job.make import make_job
from mpar.job.options import Options
from mpar.layout.mesh import AXES
from mpar.layout.params import PerAxis
from mpar.layout.sequence import sequence_runs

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


class Level(NamedTuple):
    """The bytes of activations on a rank, during one piece of work and after it."""

    peak: int
    after: int


class DryRun:
    """It remembers what it has run, and may be asked about any layout of one model and one set of options."""

    def __init__(self, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu
        self._units: dict[Hashable, list[UnitCost]] = {}
        self._buckets: dict[Hashable, BucketCost] = {}
        self._last: tuple[Job, PerAxis, OptimizerCost] | None = None
        self._peaks_of: Job | None = None
        self._peaks: dict[Hashable, int] = {}

    def units(self, job: Job, at: PerAxis, split: bool = False) -> list[UnitCost]:
        """Of the whole model. `split`: with backward as I and W."""
        length = lengths_to_run(job)[0]
        ranks = _with_as_many_tokens(length, job.degrees.cp, job.options.cp_mode == "ring")[at.get("cp", 0)]
        # Among those cp ranks, only the share of heads can differ, and it never rises. So between two that are alike,
        # all are. Each rank's dry run grows with cp, so to run them all would grow with its square.
        low, own, high = 0, bisect_left(ranks, at.get("cp", 0)), len(ranks) - 1
        while low < own < high:
            first, last = (self._units_of(job, {**at, "cp": ranks[end]}, split) for end in (low, high))
            if _work(first) == _work(last):
                return last  # its tables of positions are the longest
            middle = (low + high) // 2
            low, high = (low, middle) if own <= middle else (middle, high)
        return self._units_of(job, {**at, "cp": ranks[own]}, split)

    def _units_of(self, job: Job, at: PerAxis, split: bool) -> list[UnitCost]:
        context = (job.degrees.cp, at["cp"], job.options.cp_mode)
        experts = (job.degrees.ep, job.spread.degree, len(job.experts_at(at)))
        key = (job.micro_batch, job.degrees.tp, at["tp"], context, experts, split)
        if key not in self._units:
            self._units[key] = costs_at_any_length(job, at, self.on_gpu, split)
        return self._units[key]

    def chunks(self, job: Job, at: PerAxis, split: bool = False) -> dict[int, list[UnitCost]]:
        """The units of the rank's stage."""
        units = self.units(job, at, split)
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
        if self._peaks_of is not job:
            self._peaks_of, self._peaks = job, {}
        key = (at["pp"], at["tp"], at.get("cp", 0), len(job.experts_at(at)))
        if key not in self._peaks:
            self._peaks[key] = max(level.peak for level in self.activations(job, at))
        return self._peaks[key]

    def activations(self, job: Job, at: PerAxis) -> list[Level]:
        """Follows the stage's order, in which each piece of work takes over some bytes and leaves some."""
        order = job.schedule.order(at["pp"])
        is_split = any(work.kind == "I" for work in order)
        uses: dict[tuple[int, str], _Use] = {}
        for chunk, indices in job.units_on(at["pp"]).items():
            passing = passing_bytes(job, at, indices)
            uses[chunk, "F"], uses[chunk, "B"] = _forward_and_backward(self.chunks(job, at)[chunk], passing)
            if is_split:
                uses[chunk, "I"], uses[chunk, "W"] = _input_and_weights(self.chunks(job, at, True)[chunk], passing)

        held, levels = 0, []
        for work in order:
            use = uses[work.chunk, work.kind]
            held -= use.takes
            levels.append(Level(held + use.peak, held + use.leaves))
            held += use.leaves
        return levels

    def flops_of(self, job: Job) -> dict[tuple[int, str], int]:
        """For each chunk and kind of work, on the first rank of its stage."""
        found: dict[tuple[int, str], int] = {}
        for stage in range(job.degrees.pp):
            for chunk, units in self.chunks(job, ORIGIN | {"pp": stage}, split=True).items():
                forward = sum(unit.forward_flops for unit in units)
                weights = sum(unit.deferred_flops for unit in units)
                backward = sum(unit.flops for unit in units) - forward
                by_kind = {"F": forward, "B": backward, "I": backward - weights, "W": weights}
                found |= {(chunk, kind): flops for kind, flops in by_kind.items()}
        return found


@lru_cache(maxsize=16)
def _with_as_many_tokens(length: int, cp: int, is_ring: bool) -> list[list[int]]:
    """For each cp rank, those whose share is as long as its own, and so is the next rank's. Rank 0 has other duties."""
    shares = [sum(map(len, sequence_runs(length, cp, rank, zigzag=is_ring))) for rank in range(cp)]
    kinds = [(rank == 0, shares[rank], shares[(rank + 1) % cp]) for rank in range(cp)]
    members = defaultdict(list)
    for rank, kind in enumerate(kinds):
        members[kind].append(rank)
    return [members[kind] for kind in kinds]


def _work(units: Sequence[UnitCost]) -> list[tuple[int, list[int]]]:
    return [(unit.flops, [message.nbytes for message in unit.messages]) for unit in units]


class _Use(NamedTuple):
    """The bytes of one piece of work. Its peak includes what it takes over."""

    takes: int
    peak: int
    leaves: int


def _forward_and_backward(units: Sequence[UnitCost], passing: Sequence[Passing]) -> tuple[_Use, _Use]:
    saved = forward = backward = 0
    for unit, extra in zip(units, passing, strict=True):  # each runs on top of what those before it have saved
        forward = max(forward, saved + unit.forward_peak + extra.forward)
        backward = max(backward, saved + unit.backward_peak + extra.backward)
        saved += unit.saved
    return _Use(0, forward, saved), _Use(saved, backward, 0)


def _input_and_weights(units: Sequence[UnitCost], passing: Sequence[Passing]) -> tuple[_Use, _Use]:
    all_deferred = sum(unit.deferred for unit in units)
    saved = deferred = inputs = weights = 0  # the first two are of the units before this one
    for unit, extra in zip(units, passing, strict=True):
        deferred_by_later = all_deferred - deferred - unit.deferred
        inputs = max(inputs, saved + unit.backward_peak + deferred_by_later + extra.forward)
        weights = max(weights, deferred + unit.deferred_peak + extra.backward - extra.forward)
        saved += unit.saved
        deferred += unit.deferred
    return _Use(saved, inputs, all_deferred), _Use(all_deferred, weights, 0)


def one_sequence(job: Job) -> list[UnitCost]:
    """The model's own costs for one sequence, on one rank and with nothing recomputed."""
    options = replace(Options(), seq_len=job.seq_len, global_batch_size=1)
    return costs_at_any_length(make_job(options, job.model, ranks=1), ORIGIN, on_gpu=True)


def flops_per_token(job: Job) -> float:
    return sum(unit.flops for unit in one_sequence(job)) / job.seq_len
