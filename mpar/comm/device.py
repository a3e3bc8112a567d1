"""Choosing where arrays live and what carries them. Every rank reaches the same choice."""

import importlib
import os
import socket
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpar.comm.group import Group
from mpar.comm.values import all_gather_json
from mpar.errors import MparError, UsageError

CUDA_NOT_READY = 600
NCCL_WHEELS = ("nvidia-nccl-cu12", "nvidia-nccl-cu13")


@dataclass(frozen=True)
class Device:
    xp: Any = np  # numpy or cupy
    transport: str = "mpi"  # or "nccl", or "staged"
    description: str = "NumPy on the CPU, MPI"
    identity: str = ""  # of the GPU
    memory: int = 0
    index: int = 0  # among the GPUs that this process sees

    @property
    def is_gpu(self) -> bool:
        return self.xp is not np

    def synchronize(self) -> None:
        if self.is_gpu:
            self.xp.cuda.runtime.deviceSynchronize()

    def is_busy(self) -> bool:
        """Has a GPU work to finish? If it has failed, that is raised. Any thread may ask, and none is kept waiting."""
        if not self.is_gpu:
            return False
        self.xp.cuda.runtime.setDevice(self.index)  # each thread has its own current device
        return is_unfinished(self.xp.cuda.runtime.streamQuery(0))


def is_unfinished(status: int) -> bool:
    """Read CUDA's answer to a query of a stream or an event."""
    if status not in (0, CUDA_NOT_READY):
        reason = importlib.import_module("cupy").cuda.runtime.CUDARuntimeError(status)
        raise MparError(f"the GPU failed: {reason}. CUDA_LAUNCH_BLOCKING=1 shows in which call")
    return status == CUDA_NOT_READY


def _nccl_obstacle() -> str:
    from importlib import metadata  # slow to import, and a CPU has no need of it

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without libnccl the import succeeds, with a warning
        nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        return "the NCCL library is not installed (it comes with the extra `cuda12` or `cuda13`)"
    if all(any(metadata.distributions(name=wheel)) for wheel in NCCL_WHEELS):  # PyTorch brings one of its own
        return f"{' and '.join(NCCL_WHEELS)} have overwritten each other's files; uninstall both, and install one"
    return ""


def _find_gpu(local_rank: int) -> dict[str, Any]:
    """Select this rank's GPU and describe it, or say under "absent" why there is none."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError:
        return {"absent": "CuPy is not installed (it comes with the extra `cuda12` or `cuda13`)"}
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return {"absent": f"CUDA finds no GPU ({error})"}
    if not count:
        return {"absent": "CUDA finds no GPU"}
    cupy.cuda.Device(local_rank % count).use()  # before NCCL starts, which binds to the current device
    properties = cupy.cuda.runtime.getDeviceProperties(local_rank % count)
    uuid = properties["uuid"][:16].hex()
    if len(uuid) < 32:  # CuPy cuts a UUID off at its first zero byte
        uuid += f"{socket.gethostname()} {[properties[f'pci{part}ID'] for part in ('Domain', 'Bus', 'Device')]}"
    return {
        "index": local_rank % count,
        "name": properties["name"].decode(),
        # Indices say nothing once CUDA_VISIBLE_DEVICES differs by rank. NCCL, for its part, takes ranks
        # with different host ids to be on different GPUs.
        "identity": uuid + os.environ.get("NCCL_HOSTID", ""),
        "memory": properties["totalGlobalMem"],
        "no_nccl": _nccl_obstacle(),
    }


def choose_device(everyone: Group, local_rank: int, device: str, comm: str) -> Device:
    if device == "cpu":
        if comm == "nccl":
            raise UsageError("--comm nccl needs GPU arrays; drop it or --device cpu", everywhere=True)
        return Device()
    found = all_gather_json(everyone, _find_gpu(local_rank), why="compare GPUs")
    for rank, gpu in enumerate(found):
        if "absent" in gpu:
            if device == "auto" and comm != "nccl":
                return Device(description=f"{Device.description} ({gpu['absent'].split(' (')[0]})")
            asked = "--device cuda" if device == "cuda" else "--comm nccl"
            raise UsageError(f"{asked} needs a GPU, but on rank {rank} {gpu['absent']}", everywhere=True)

    obstacle = ""
    identity, users = Counter(gpu["identity"] for gpu in found).most_common(1)[0]
    if users > 1:
        sharers = [rank for rank, gpu in enumerate(found) if gpu["identity"] == identity]
        obstacle = f"ranks {sharers[0]} and {sharers[1]} share a GPU, which NCCL refuses"
    else:
        obstacle = next((gpu["no_nccl"] for gpu in found if gpu["no_nccl"]), "")
    if obstacle and comm == "nccl":
        raise UsageError(f"--comm nccl: {obstacle}. --comm mpi stages through the host instead", everywhere=True)

    mine, staged = found[everyone.rank], bool(obstacle) or comm == "mpi"
    path = f"MPI staged through the host ({obstacle or '--comm mpi'})" if staged else "NCCL"
    transport, description = "staged" if staged else "nccl", f"CuPy on {mine['name']}, {path}"
    cupy = importlib.import_module("cupy")
    return Device(cupy, transport, description, mine["identity"], mine["memory"], mine["index"])
