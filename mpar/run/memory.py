"""Refusing a job that cannot fit in memory, before anything is allocated."""

import os
import socket
from collections import Counter
from pathlib import Path

from mpar.comm.values import all_gather_json, together
from mpar.comm.world import World
from mpar.display import size_text
from mpar.errors import UsageError
from mpar.footprint import footprint, optimizer_bytes
from mpar.job import Job


def host_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text)) if text.isdigit() else total


def check_memory(world: World, job: Job) -> None:
    at, host = job.mesh.coords(world.rank), socket.gethostname()
    need = footprint(job, at)
    pools = {f"host {host}": (sum(need), host_memory())}
    if world.device.is_gpu:
        offloaded = optimizer_bytes(job, at) * job.options.offload_optimizer
        gpu = f"GPU {world.device.identity[:8]} of {host}"
        pools = {f"host {host}": (offloaded, host_memory()), gpu: (sum(need), world.device.memory)}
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
