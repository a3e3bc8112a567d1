"""What the Trainer needs to run FSDP and DeepSpeed on CPU ranks, and to end cleanly there."""

import argparse
import os
import sys

import torch.distributed as dist
from accelerate import DistributedType, PartialState


def prepare(flags: argparse.Namespace) -> None:
    """Call this after the training arguments are made, which start the process group."""
    if flags.fsdp or flags.mesh:
        # On CPU ranks accelerate passes over an FSDP plugin, and refuses tensor parallelism.
        # The device stays the CPU, and the backend stays gloo.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    if flags.zero is not None:
        import deepspeed

        # DeepSpeed would spend minutes compiling an all-reduce that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # accelerate takes these two steps itself only on an accelerator.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        PartialState().distributed_type = DistributedType.DEEPSPEED


def leave() -> None:
    """gloo's threads can abort a process during Python's own shutdown."""
    if dist.is_initialized():
        dist.barrier()
    sys.stdout.flush()
    os._exit(0)
