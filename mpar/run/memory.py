"""How much memory a rank needs, and refusing a job that cannot fit before anything is allocated."""

import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from mpar.arrays import is_half, widened
from mpar.comm.values import all_gather_json, together
from mpar.comm.world import World
from mpar.errors import UsageError
from mpar.files.progress import size_text
from mpar.job import Job
from mpar.layout.buckets import BucketLayout
from mpar.pipeline.schedule import compute_order


class Footprint(NamedTuple):
    """Bytes. The first three are exact and last the whole run; `activations` is an estimate of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def persistent(self) -> int:
        return self.weights + self.gradients + self.optimizer


def footprint(
    job: Job, at: Mapping[str, int], buckets: Sequence[BucketLayout], activations: int | None = None
) -> Footprint:
    narrow, wide = job.dtype.itemsize, widened(job.dtype).itemsize
    size, owned = (sum(bucket.size for bucket in buckets), sum(len(bucket.owned(at["sharding"])) for bucket in buckets))
    return Footprint(
        weights=size * narrow,
        gradients=size * (wide if job.options.amp_master_grad else narrow),
        optimizer=owned * wide * (3 if is_half(job.dtype) else 2),
        activations=peak_activations(job, at["pp"]) if activations is None else activations,
    )


def peak_activations(job: Job, stage: int) -> int:
    """What the layers save for backward, for the micro-batches that the schedule has in flight."""
    model, options, tp, pp = job.model, job.options, job.degrees.tp, job.degrees.pp
    residual = model.hidden / (tp if options.sequence_parallel else 1)
    attention = 2 * (model.heads + model.kv_heads) * model.head_dim + model.heads * (job.seq_len + 64) / 2
    mlp = model.ffn * (2 if model.family == "gpt2" else 3) * max(model.top_k, 1)
    block = 4 * residual + (attention + mlp) / tp + 2 * model.top_k * model.hidden  # elements for one token
    parts = [
        len(blocks) * (residual if options.recompute else block) + (blocks.stop == model.layers) * model.vocab / tp
        for blocks in job.parts
    ]
    order = compute_order(str(options.schedule), stage, pp, len(job.parts) // pp, job.micro_batches)
    held = max(accumulate(-parts[work.part] if work.backward else parts[work.part] for work in order))
    return int((held + block) * job.micro_batch * job.seq_len * job.dtype.itemsize)


def host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text)) if text.isdigit() else total


def check_memory(world: World, job: Job) -> None:
    at, host = job.mesh.coords(world.rank), socket.gethostname()
    need = footprint(job, at, job.buckets(at))
    pools = {f"host {host}": (sum(need), host_memory())}
    if world.device.is_gpu:
        offloaded = need.optimizer * job.options.offload_optimizer
        gpu = f"GPU {world.device.identity[:8]} of {host}"
        pools = {f"host {host}": (offloaded, host_memory()), gpu: (sum(need) - offloaded, world.device.memory)}
    needed: Counter[str] = Counter()
    for theirs in all_gather_json(world.host, pools, why="add up the memory needed"):
        needed.update({pool: nbytes for pool, (nbytes, _) in theirs.items()})
    with together(world.host, "check the memory"):
        for pool, (_, capacity) in pools.items():
            if needed[pool] > capacity:
                detail = ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in need._asdict().items())
                raise UsageError(
                    f"the ranks on {pool} need about {size_text(needed[pool])} of memory, and it has "
                    f"{size_text(capacity)} (rank {world.rank}: {detail}). Use more nodes with --tp, --pp or --shard, "
                    "a smaller --micro_batch_size, or --recompute; `mpar plan` compares layouts"
                )
