"""What a rank's buckets hold, and send in a step. Buckets that are alike run once."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import NamedTuple

from mpar.comm.axes import Axes
from mpar.job.dry.ops import DryOps
from mpar.job.dry.units import dry_rank
from mpar.job.dry.world import Message, merged
from mpar.job.job import Job
from mpar.layout.buckets import BucketLayout
from mpar.layout.params import PerAxis
from mpar.nn import Parameter, Sequential
from mpar.optim.zero import ZeroAdamW


class OptimizerCost(NamedTuple):
    weights: int  # bytes
    gradients: int
    state: int  # the moments, and any master weights
    messages: list[Message]  # of a whole step


class _Holder(Sequential):
    """The optimizer takes its parameters from layers."""

    def __init__(self, parameters: list[Parameter]) -> None:
        super().__init__()
        self.held = parameters


class BucketCost(NamedTuple):
    once: OptimizerCost  # with the messages that come after backward
    each_pass: list[Message]  # of one forward and one backward


class Passing(NamedTuple):
    """Bytes of whole weights and gradients that a rank holds only while some unit runs."""

    forward: int = 0
    backward: int = 0


def optimizer_cost(job: Job, at: PerAxis, known: dict[Hashable, BucketCost]) -> OptimizerCost:
    """`known` may be kept for other ranks, and for other layouts of the same options."""
    chunks = job.units_on(at["pp"]).values()
    layouts: dict[Hashable, BucketLayout] = {}  # one of each kind
    counts: Counter[Hashable] = Counter()
    passes: Counter[Hashable] = Counter()  # that use a bucket of that kind, for one micro-batch
    for layout in job.buckets(at):
        sharing = layout.sharing
        groups = (sharing.copies, sharing.summed, sharing.shards, sharing.spread and job.spread)
        ends_broadcast = layout.owner == (sharing.shard_of(at) + 1) % sharing.shards  # and so passes nothing on
        kind = (layout.size, groups, layout.owner is None, layout.zero, len(layout.owned(at)), ends_broadcast)
        layouts.setdefault(kind, layout)
        counts[kind] += 1
        if layout.units:
            passes[kind] += sum(any(unit in chunk for unit in layout.units) for chunk in chunks)

    weights = gradients = state = 0
    messages = []
    for kind_of_bucket, count in counts.items():
        key = (kind_of_bucket, at["tp"] == 0, at["tp"] == job.degrees.tp - 1, job.features.optimizer)
        if key not in known:
            known[key] = _run(layouts[kind_of_bucket], job, at)
        once, each_pass = known[key]
        weights += count * once.weights
        gradients += count * once.gradients
        state += count * once.state
        messages += [message.times(passes[kind_of_bucket] * job.micro_batches) for message in each_pass]
        messages += [message.times(count) for message in once.messages]
    return OptimizerCost(weights, gradients, state, merged(messages))


class _DryOptimizer:
    """The real optimizer, for units that do nothing but hold the given buckets."""

    def __init__(self, units: Sequence[Sequence[BucketLayout]], job: Job, at: PerAxis) -> None:
        self.world, dry = dry_rank(job, at), DryOps(job, on_gpu=True)  # a GPU's ops take a bucket in one piece
        self.memory = dry.memory
        layouts = list({id(layout): layout for unit in units for layout in unit}.values())
        parameters = {
            spec.name: Parameter(spec, spec.local_shape(layout.degrees, at))
            for layout in layouts
            for spec in layout.specs
        }
        self.units = [_Holder([parameters[spec.name] for layout in unit for spec in layout.specs]) for unit in units]
        axes = Axes(self.world, job.mesh)
        self.optimizer = ZeroAdamW(self.units, layouts, job.model.size, axes, dry.ops, job.features.optimizer)

    def one_pass(self) -> list[Passing]:
        """For each unit, the bytes that are held while it runs, above those held at the end."""
        stage = self.optimizer.stage
        forward = [self.memory.live for _ in stage.with_weights(self.units)]
        gradients, weights = stage.with_gradients(self.units[::-1], False), stage.with_weights(self.units[::-1])
        backward = [self.memory.live for _ in zip(gradients, weights, strict=True)]
        lasting = self.memory.live
        return [Passing(ahead - lasting, back - lasting) for ahead, back in zip(forward, backward[::-1], strict=True)]


def _run(layout: BucketLayout, job: Job, at: PerAxis) -> BucketCost:
    dry = _DryOptimizer([[layout]], job, at)
    dry.one_pass()
    each_pass = dry.world.tally.take()
    dry.optimizer.reduce()
    dry.optimizer.update(learning_rate=0.0, norm=0.0)
    (bucket,) = dry.optimizer.buckets
    state = sum(moment.nbytes for moment in bucket.state.values())
    if bucket.has_master:
        state += bucket.master.nbytes
    once = OptimizerCost(bucket.lasting_data.nbytes, bucket.lasting_grad.nbytes, state, dry.world.tally.take())
    return BucketCost(once, each_pass)


def passing_bytes(job: Job, at: PerAxis, units: range) -> list[Passing]:
    """For each unit of one chunk. In a run of alike units, the second stands for all but the first and last."""
    layouts_of: dict[int, list[BucketLayout]] = {unit: [] for unit in units}
    for layout in job.buckets(at):
        for unit in layouts_of.keys() & layout.units:
            layouts_of[unit].append(layout)
    if not any(layouts_of.values()):
        return [Passing()] * len(units)

    stand_in: dict[int, int] = {}
    for _, alike in groupby(units, key=lambda unit: [(layout.size, len(layout.units)) for layout in layouts_of[unit]]):
        run = list(alike)
        stand_in |= {unit: unit if unit in (run[0], run[-1]) else run[1] for unit in run}
    kept = sorted(set(stand_in.values()))
    dry = _DryOptimizer([layouts_of[unit] for unit in kept], job, at)
    dry.one_pass()  # the first allocates what lasts
    found = dict(zip(kept, dry.one_pass(), strict=True))
    return [found[stand_in[unit]] for unit in units]
