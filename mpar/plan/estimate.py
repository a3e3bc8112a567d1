"""A rough step time for each valid layout: products at a fixed rate, ring collectives, and no overlap."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mpar.comm.wire import kind_of, ring_factor
from mpar.job.dry.costs import ORIGIN, DryRun
from mpar.job.dry.world import Message
from mpar.job.job import Job
from mpar.job.options import option
from mpar.pipeline.schedule import forwards_only
from mpar.pipeline.timeline import Timeline, play
from mpar.pipeline.work import Compute
from mpar.plan.messages import MessagePlan


@dataclass(frozen=True)
class Hardware:
    """Each is a flag of `mpar.plan`, declared and checked as the training options are."""

    flops: float = option("hardware", 0.0, "FLOP/s that one rank achieves", least=1e-30)
    bandwidth: float = option("hardware", 0.0, "bytes a second out of one rank", least=1e-30)
    latency: float = option("hardware", 0.0, "seconds for one hop", least=0)
    ranks_per_node: int = option("hardware", 0, "with --node_bandwidth", least=1)
    node_bandwidth: float | None = option("hardware", None, "bytes a second for groups within a node", least=1e-30)
    memory: float | None = option("hardware", None, "bytes for one rank; layouts that need more go last", least=1e-30)


class Estimate(NamedTuple):
    job: Job
    compute: float  # seconds, of the slowest stage
    communication: float
    bubble: float
    memory: int

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.bubble


def _ring(op: str, ranks: int) -> tuple[int, float]:
    """A call's hops, and the bytes on the wire for each byte given to it."""
    kind = kind_of(op)
    if kind == "reduce":  # a bucket's owner stands for the others in turn, which comes to an even split
        kind = "reduce_scatter"
    elif kind == "broadcast":
        kind = "all_gather"
    if kind not in ("all_reduce", "reduce_scatter", "all_gather"):
        return 1, 1
    return (2 if kind == "all_reduce" else 1) * (ranks - 1), ring_factor(kind, ranks)


def _members(job: Job, group: str) -> Sequence[int]:
    """Those of rank 0's group of that name."""
    if group == "world":
        return job.mesh.ranks
    if group == "ep":
        return [job.mesh.rank_at(at) for at in job.spread.block(ORIGIN)]
    if group == "tie":
        stages = job.mesh.group(0, "pp")
        return (stages[0], stages[-1])
    if group.startswith("expert "):
        axis = group.removeprefix("expert ")
        return job.mesh.group(0, axis)[:: getattr(job.spread, axis)]
    return job.mesh.group(0, group)


def _seconds(job: Job, messages: Sequence[Message], hardware: Hardware) -> float:
    total = 0.0
    for message in messages:
        members = _members(job, message.group)
        hops, load = _ring(message.op, len(members))
        is_within_node = hardware.node_bandwidth and max(members) < hardware.ranks_per_node
        bandwidth = hardware.node_bandwidth if is_within_node else None
        total += message.calls * hops * hardware.latency + message.nbytes * load / (bandwidth or hardware.bandwidth)
    return total


def _unlike_stages(job: Job, plan: MessagePlan) -> Counter[int]:
    """For the first of each set of stages with alike units, how many there are. It holds the most activations."""
    firsts: dict[tuple[int, ...], int] = {}
    counts: Counter[int] = Counter()
    for stage in range(job.degrees.pp):
        chunks = plan.dry.chunks(job, ORIGIN | {"pp": stage})
        kind = tuple(id(unit) for units in chunks.values() for unit in units)
        counts[firsts.setdefault(kind, stage)] += 1
    return counts


def _one_micro_batch(job: Job) -> Job:
    """Its messages between stages are those that each of the job's micro-batches has."""

    def order(stage: int) -> list[Compute]:
        forwards = forwards_only(job.schedule.placement, stage, 1)
        return forwards + [work._replace(kind="B") for work in reversed(forwards)]

    return replace(job, micro_batches=1, schedule=replace(job.schedule, micros=1, order=order))


def flops_timeline(job: Job, dry: DryRun) -> Timeline:
    """The schedule, with each piece of work as long as its FLOPs."""
    flops = dry.flops_of(job)
    return play(job.schedule.orders, job.schedule.placement, lambda work: flops[work.chunk, work.kind])


def estimate(job: Job, hardware: Hardware, plan: MessagePlan) -> Estimate:
    stages, updates, memories, alone = [], [], [], _one_micro_batch(job)
    for stage, count in _unlike_stages(job, plan).items():
        at = ORIGIN | {"pp": stage}
        around = plan.around_the_layers(alone, at)
        each_step = [message for message in around if message.group == "world"]
        each_micro_batch = [message for message in around if message.group != "world"] + plan.layers(job, at)
        flops = sum(unit.flops for units in plan.dry.chunks(job, at).values() for unit in units)
        stages += count * [(flops / hardware.flops, _seconds(job, each_micro_batch, hardware))]
        updates.append(_seconds(job, each_step + plan.dry.optimizer(job, at).messages, hardware))
        memories.append(sum(plan.dry.footprint(job, at)))
    compute, sending = max(stages, key=sum)
    if job.schedule.name in ("1f1b", "gpipe", "interleaved"):
        # The first micro-batch has to cross the other stages too. With chunks, it takes only a part of each.
        bubble = sum(sorted(map(sum, stages))[:-1]) / (len(job.chunks) // job.degrees.pp)
    else:
        timeline = flops_timeline(job, plan.dry)
        idle = min(timeline.idle)  # of the busiest stage
        bubble = (compute + sending) * job.micro_batches * idle / (timeline.length - idle)
    return Estimate(job, compute * job.micro_batches, sending * job.micro_batches + max(updates), bubble, max(memories))
