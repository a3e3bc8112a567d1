"""A rough step time for each valid layout: products at a fixed rate, ring collectives, and no overlap."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mpar.errors import UsageError
from mpar.job import fit
from mpar.job.footprint import footprint
from mpar.job.job import Job, make_job
from mpar.job.options import Options
from mpar.plan.messages import Message, group_size, micro_batch_messages, update_messages


class Hardware(NamedTuple):
    flops: float  # a second, as one rank achieves
    bandwidth: float  # bytes a second, out of one rank
    latency: float  # seconds for one hop
    ranks_per_node: int = 1
    node_bandwidth: float | None = None  # between the ranks of one node
    memory: float | None = None  # bytes for one rank


class Estimate(NamedTuple):
    job: Job
    compute: float  # seconds, of the slowest stage
    communication: float
    bubble: float
    memory: int

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.bubble


def _seconds(job: Job, messages: Sequence[Message], hardware: Hardware) -> float:
    total = 0.0
    for message in messages:
        n, op = group_size(job, message.group), message.op.removesuffix("_max")
        members = job.mesh.ranks if message.group == "world" else job.mesh.group(0, message.group.replace("tie", "pp"))
        bandwidth = hardware.node_bandwidth if max(members) < hardware.ranks_per_node else None
        # (hops, bytes on the wire for each byte handed over). A broadcast's owner stands for the others in turn.
        rings = {
            "all_reduce": (2 * (n - 1), 2 * (n - 1) / n),
            "all_gather": (n - 1, n - 1),
            "broadcast": (n - 1, n - 1),
        }
        hops, load = rings.get(op, (n - 1, (n - 1) / n) if op.startswith("reduce") else (1, 1))
        total += message.calls * hops * hardware.latency + message.nbytes * load / (bandwidth or hardware.bandwidth)
    return total


def estimate(job: Job, hardware: Hardware) -> Estimate:
    degrees, tokens = job.degrees, job.micro_batch * job.seq_len
    head = 6 * job.model.vocab * job.model.hidden
    block = (job.flops_per_token - head) / job.model.layers * (4 / 3 if job.options.recompute else 1)
    stages, updates, memories = [], [], []
    for stage in range(degrees.pp):
        at: Mapping[str, int] = {"dp": 0, "sharding": 0, "pp": stage, "tp": 0}
        flops = sum(len(b) * block + head * (b.stop == job.model.layers) for b in job.parts_of(stage).values())
        stages.append(
            (flops * tokens / degrees.tp / hardware.flops, _seconds(job, micro_batch_messages(job, at), hardware))
        )
        updates.append(_seconds(job, update_messages(job, at), hardware))
        memories.append(sum(footprint(job, at)))
    compute, sending = max(stages, key=sum)
    # The first micro-batch has to cross the other stages too. With chunks, it takes only a part of each.
    bubble = sum(sorted(map(sum, stages))[:-1]) / (len(job.parts) // degrees.pp)
    return Estimate(job, compute * job.micro_batches, sending * job.micro_batches + max(updates), bubble, max(memories))


def rank_layouts(job: Job, options: Options, hardware: Hardware) -> list[Estimate]:
    """Every valid layout for the job's batch, fastest first; those that do not fit the memory come last."""
    ranks, found = len(job.mesh.ranks), []
    options = replace(
        options, global_batch_size=job.global_batch, gradient_accumulation_steps=None, pp_split=(), order=()
    )
    for tp, pp in fit.model_splits(job.model, ranks, fit.chunks_of(options)):
        for shard in fit.divisors(ranks // (tp * pp)):
            layout = replace(
                options, tensor_parallel_degree=tp, pipeline_parallel_degree=pp, sharding_parallel_degree=shard
            )
            try:
                found.append(estimate(make_job(layout, job.model, ranks), hardware))
            except UsageError:
                continue
    return sorted(found, key=lambda e: (e.memory > (hardware.memory or e.memory), e.seconds))
