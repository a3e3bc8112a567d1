"""Under sharding with split_param and without main_grad, Paddle 3.3.1 applies zero gradients after the first step.

The gradients are views of one buffer, which is what the optimizer reduces and applies. Its `clear_grad`
(DygraphShardingOptimizerV2) calls `clear_gradient`, after which the next backward replaces a gradient and does not
add to it. From then on the buffer stays zero. The C++ that does this (`SetFakeEmpty`) has no case for the device,
but this has been run only on a CPU.

The gradient here is always 1, so the weight must go to -1, -2 and -3, as it does without split_param.

With LAUNCH for `python -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node`:

    $ LAUNCH 2 fault_zero_gradients.py --split_param
    the weight after each step is [-1.0, -1.0, -1.0]
    $ LAUNCH 2 fault_zero_gradients.py
    the weight after each step is [-1.0, -2.0, -3.0]
"""

import sys

import on_cpu
import paddle
from paddle import nn
from paddle.distributed import fleet

on_cpu.install()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = "--split_param" in sys.argv
fleet.init(is_collective=True, strategy=strategy)

linear = nn.Linear(1, 1, weight_attr=nn.initializer.Constant(0), bias_attr=False)
sgd = paddle.optimizer.SGD(1.0, parameters=linear.parameters())
model, optimizer = fleet.distributed_model(linear), fleet.distributed_optimizer(sgd)

weights = []
for _ in range(3):
    model(paddle.ones([1, 1])).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    weights.append(linear.weight.item())
print("the weight after each step is", weights)
paddle.distributed.barrier()
