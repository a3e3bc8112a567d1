"""Paddle 3.3.1 counts a tied weight twice in a pipeline's clip norm.

The clip skips a copy whose `is_firstly_shared` is False. PipelineLayer (pp_layers.py, line 759) sets that only where
`param.name`, such as "linear_0.w_0", is among the shared attributes, such as "weight", so it never does.
Setting it by hand (--marked) cures this. Upstream has merged a fix, https://github.com/PaddlePaddle/Paddle/pull/78680,
which 3.3.1 does not have.

The only weight here is the tied one, so SGD at a rate of 1 must move it by the clip's limit, 0.1.

With LAUNCH for `python -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node`:

    $ LAUNCH 2 fault_tied_clip_norm.py
    the update's norm is 0.0707
    $ LAUNCH 2 fault_tied_clip_norm.py --marked
    the update's norm is 0.1000
"""

import sys

import on_cpu
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

on_cpu.install()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()

tied = SharedLayerDesc("tied", nn.Linear, shared_weight_attr="weight", in_features=4, out_features=4, bias_attr=False)
layers = PipelineLayer([tied, tied], topology=groups.topology(), loss_fn=nn.MSELoss())
(weight,) = layers.parameters()
if "--marked" in sys.argv:
    weight.is_firstly_shared = groups.get_stage_id() == 0
sgd = paddle.optimizer.SGD(1.0, parameters=[weight], grad_clip=nn.ClipGradByGlobalNorm(0.1))
model, optimizer = fleet.distributed_model(layers), fleet.distributed_optimizer(sgd)

before = weight.clone()
model.train_batch([paddle.ones([1, 4]), paddle.full([1, 4], 10.0)], optimizer)
print(f"the update's norm is {float(paddle.linalg.norm(weight - before)):.4f}")
paddle.distributed.barrier()
