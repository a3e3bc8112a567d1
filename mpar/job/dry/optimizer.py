"""What a rank's buckets hold, and send in a step. Buckets that are alike run once."""

from collections.abc import Hashable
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
    messages: list[Message]


class _Holder(Sequential):
    """The optimizer takes its parameters from layers."""

    def __init__(self, parameters: list[Parameter]) -> None:
        super().__init__()
        self.held = parameters


def optimizer_cost(job: Job, at: PerAxis, known: dict[Hashable, OptimizerCost]) -> OptimizerCost:
    """`known` may be kept for other ranks, and for other layouts of the same options."""
    costs = []
    for layout in job.buckets(at):
        owned = len(layout.owned(at["sharding"]))
        sharing = layout.sharing._replace(stages=())
        kind = (layout.size, sharing, layout.owner is None, owned, at["tp"] == 0, job.features.optimizer)
        if kind not in known:
            known[kind] = _run(layout, job, at)
        costs.append(known[kind])
    return OptimizerCost(
        weights=sum(cost.weights for cost in costs),
        gradients=sum(cost.gradients for cost in costs),
        state=sum(cost.state for cost in costs),
        messages=merged(message for cost in costs for message in cost.messages),
    )


def _run(layout: BucketLayout, job: Job, at: PerAxis) -> OptimizerCost:
    world, ops = dry_rank(job, at), DryOps(job, on_gpu=True).ops  # a GPU's ops take a bucket in one piece
    holder = _Holder([Parameter(spec, spec.local_shape(layout.degrees, at)) for spec in layout.specs])
    optimizer = ZeroAdamW([holder], [layout], job.model.size, Axes(world, job.mesh), ops, job.features.optimizer)
    optimizer.reducer.prepare(holder)
    optimizer.reduce()
    optimizer.update(learning_rate=0.0, norm=0.0)
    (bucket,) = optimizer.buckets
    state = sum(moment.nbytes for moment in bucket.state.values())
    if bucket.has_master:
        state += bucket.master.nbytes
    return OptimizerCost(bucket.data.nbytes, bucket.grad.nbytes, state, world.tally.take())
