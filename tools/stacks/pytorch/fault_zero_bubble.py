"""PyTorch 2.13.0 and 2.16.0: schedules that split backward give wrong gradients under DDP, and in nested FSDP2 units.

The first is the maintainers' own issue, https://github.com/pytorch/pytorch/issues/144530. The second needs a unit
inside the stage's root unit that reshards after forward, as such a unit does by default.

    torchrun --standalone --nproc-per-node 4 fault_zero_bubble.py

Each line is the largest relative error of a gradient, against one plain backward over the whole batch:

    0.0000  ScheduleInterleaved1F1B with DDP
    0.3042  ScheduleInterleavedZeroBubble with DDP
    0.0000  ScheduleInterleaved1F1B with FSDP2
    1.0000  ScheduleInterleavedZeroBubble with FSDP2
    0.0000  ScheduleInterleaved1F1B with FSDP2, reshard_after_forward=False
    0.0000  ScheduleInterleavedZeroBubble with FSDP2, reshard_after_forward=False
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B, ScheduleInterleavedZeroBubble
from torch.distributed.tensor import DTensor

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
stage, replica = mesh.get_coordinate()


def wrap(chunk: nn.Sequential, wrapper: str) -> nn.Module:
    if wrapper == "DDP":
        return nn.parallel.DistributedDataParallel(chunk, process_group=mesh.get_group("dp"))
    fully_shard(chunk[0], mesh=mesh["dp"], reshard_after_forward=wrapper == "FSDP2")  # True is its default
    return fully_shard(chunk, mesh=mesh["dp"])


def worst_error(schedule_class: type, wrapper: str) -> float:
    torch.manual_seed(0)
    chunks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(4)))
    x, target = torch.randn(2, 16, 4)
    plain = copy.deepcopy(chunks)
    nn.functional.mse_loss(plain(x), target).backward()

    own, stages = (stage, stage + 2), []
    for index in own:
        shapes = torch.zeros(2, 4, requires_grad=index > 0), torch.zeros(2, 4, requires_grad=True)
        stages.append(PipelineStage(wrap(chunks[index], wrapper), index, 4, "cpu", *shapes, group=mesh.get_group("pp")))
    schedule = schedule_class(stages, 4, nn.functional.mse_loss)
    if stage == 0:
        schedule.step(x.chunk(2)[replica])
    else:
        schedule.step(target=target.chunk(2)[replica])

    worst = torch.zeros(())
    for index in own:
        for found, expected in zip(chunks[index].parameters(), plain[index].parameters(), strict=True):
            grad = found.grad.full_tensor() if isinstance(found.grad, DTensor) else found.grad
            if grad is None:
                grad = torch.zeros_like(expected)
            worst = worst.max((grad - expected.grad).norm() / expected.grad.norm())
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


for wrapper in ("DDP", "FSDP2", "FSDP2, reshard_after_forward=False"):
    for schedule_class in (ScheduleInterleaved1F1B, ScheduleInterleavedZeroBubble):
        error = worst_error(schedule_class, wrapper)
        if dist.get_rank() == 0:
            print(f"{error:.4f}  {schedule_class.__name__} with {wrapper}", flush=True)
dist.barrier()
os._exit(0)  # gloo's threads now and then abort the interpreter as it shuts down
