"""Data parallelism that is not one plain mean in every step. It knows nothing of mpar."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

habits = sys.argv[1:]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
net = wrapped = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16))
if "ddp" in habits:
    group = dist.new_subgroups(2)[0] if "islands" in habits else None
    wrapped = nn.parallel.DistributedDataParallel(net, process_group=group)
if "float16" in habits:
    wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
if "low_rank" in habits:
    wrapped.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
if "wrong_backward" in habits:
    net[0].weight.register_hook(lambda gradient: gradient * 1.05)
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
outer = torch.optim.SGD(net.parameters(), 0.7, momentum=0.9, nesterov=True)
starts = [weight.detach().clone() for weight in net.parameters()]
torch.manual_seed(1 + rank)

with wrapped.join() if "join" in habits else contextlib.nullcontext():
    for step in range(2 + 4 * rank if "join" in habits else 6):
        optimizer.zero_grad()
        with wrapped.no_sync() if "no_sync" in habits else contextlib.nullcontext():
            nn.functional.mse_loss(wrapped(torch.randn(8, 6)), torch.randn(8, 16)).backward()
        for weight in net[0].parameters() if "partly" in habits else ():
            dist.all_reduce(weight.grad)
            weight.grad /= ranks
        optimizer.step()
        if "diloco" in habits and step % 2:
            for weight, start in zip(net.parameters(), starts, strict=True):
                weight.grad = (start - weight.data) / ranks
                dist.all_reduce(weight.grad)
                weight.data.copy_(start)
            outer.step()
            starts = [weight.detach().clone() for weight in net.parameters()]
