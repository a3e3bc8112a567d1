"""Start and end DeepSpeed's ranks on a CPU. Nothing here changes what DeepSpeed computes."""

import os
import sys

import deepspeed
import torch.distributed as dist


def start() -> None:
    # Without this, DeepSpeed compiles a shared-memory all-reduce in C++. With it, gloo does every collective.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not dist.is_initialized():  # the Trainer's arguments start it
        dist.init_process_group("gloo")
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def finish() -> None:
    """Leave without the interpreter's teardown, in which gloo's threads can abort the process."""
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)
