"""A PyTorch script that hangs: 8 batches do not split evenly over 3 ranks. It imports nothing of mpar.

torchrun --nproc-per-node 3 -m mpar.watch --hang_timeout 5 examples/uneven_batches.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = torch.randn(8, 4, 8)

for batch in batches[dist.get_rank() :: dist.get_world_size()]:
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()

dist.barrier()
dist.destroy_process_group()
