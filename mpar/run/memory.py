"""Refusing a job that cannot fit in memory, before anything is allocated."""

import os
import socket
from collections import Counter
from pathlib import Path

from mpar.comm.values import all_gather_json, together
from mpar.errors import UsageError
from mpar.job.dry.costs import DryRun, Footprint
from mpar.job.job import Job
from mpar.launch.world import World
from mpar.terminal.tables import size_text

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
BYTES_PER_TOKEN = 16  # a step's inputs and targets are all on the host at once


def host_limits() -> dict[str, int]:
    """The bytes of each pool that this process's memory counts against: the host, and the cgroups around it."""
    host = socket.gethostname()
    limits = {f"host {host}": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
    memberships = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controllers, own in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        for cgroup in (Path(own), *Path(own).parents):  # Slurm sets its limit some levels above the process
            # Version 2 has one tree with no name, and version 1 a tree for each controller.
            file = (
                CGROUPS
                / controllers
                / cgroup.relative_to("/")
                / ("memory.limit_in_bytes" if controllers else "memory.max")
            )
            text = file.read_text().strip() if os.access(file, os.R_OK) else ""
            if text.isdigit():
                limits[f"host {host} (cgroup {cgroup})"] = int(text)
    return limits


def check_memory(world: World, job: Job) -> list[str]:
    """Returns a notice if the activations could not be counted."""
    at, dry, notices = job.mesh.coords(world.rank), DryRun(world.device.is_gpu), []
    tokens = job.micro_batch * job.micro_batches * job.seq_len * BYTES_PER_TOKEN
    held = dry.optimizer(job, at)
    need = Footprint(held.weights, held.gradients, 0 if job.options.offload_optimizer else held.state, 0)
    if tokens < min(host_limits().values()):  # or the dry run's own tokens might not fit
        try:
            need = need._replace(activations=dry.peak_activations(job, at))
        except Exception as error:  # a user's layer may need values, or be wrong, and the real step will tell which
            notices.append(f"the memory check leaves out the activations, as their dry run failed ({error!r})")

    on_host, pools = tokens + sum(need), {}
    if world.device.is_gpu:
        on_host = tokens + (held.state if job.options.offload_optimizer else 0)
        pools[f"GPU {world.device.identity[:8]} of {socket.gethostname()}"] = (sum(need), world.device.memory)
    pools |= {pool: (on_host, capacity) for pool, capacity in host_limits().items()}
    needed: Counter[str] = Counter()
    for theirs in all_gather_json(world.host, pools, why="add up the memory needed"):
        needed.update({pool: nbytes for pool, (nbytes, _) in theirs.items()})
    with together(world.host, "check the memory"):
        for pool, (_, capacity) in pools.items():
            if needed[pool] > capacity:
                parts = need._asdict() | {"tokens": tokens}
                detail = ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in parts.items())
                raise UsageError(
                    f"the ranks on {pool} need about {size_text(needed[pool])} of memory, and it has "
                    f"{size_text(capacity)} (rank {world.rank}: {detail}). Use more nodes with --tp, --pp or --shard, "
                    "--zero 3, --cp, a smaller --micro_batch_size, or --recompute; `mpar plan` compares layouts. "
                    "This is an estimate, and --skip_memory_check starts the job anyway"
                )
    return notices
