"""Under sharding with split_param, Paddle 3.3.1's delay_scale_loss does not divide by the count of micro-batches.

`_optimizer_step` (pipeline_parallel.py) binds `main_grad` to a scaled copy. The buffer that the optimizer reduces
and applies keeps the first step's unscaled sum, and no later gradient reaches it.

The last layer's bias here has gradients of 1, 2 and 3, so it must go to -1, -3 and -6, as it does without the option.

With LAUNCH for `python -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node`:

    $ LAUNCH 4 fault_delayed_scale.py --delay_scale_loss
    the bias after each step is [-4.0, -7.0, -9.0]
    $ LAUNCH 4 fault_delayed_scale.py
    the bias after each step is [-1.0, -3.0, -6.0]
"""

import sys

import on_cpu
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

on_cpu.install()
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": 2, "sharding_degree": 2}
strategy.hybrid_configs["sharding_configs"].split_param = True
strategy.hybrid_configs["pp_configs"].delay_scale_loss = "--delay_scale_loss" in sys.argv
strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": 1}
fleet.init(is_collective=True, strategy=strategy)
groups = fleet.get_hybrid_communicate_group()

linears = [LayerDesc(nn.Linear, 1, 1), LayerDesc(nn.Linear, 1, 1)]
layers = PipelineLayer(linears, topology=groups.topology(), loss_fn=lambda output, factor: (output * factor).sum())
MixPrecisionLayer(layers)  # it makes the parameters accumulate in main_grad
sgd = MixPrecisionOptimizer(paddle.optimizer.SGD(1.0, parameters=layers.parameters()))
model, optimizer = fleet.distributed_model(layers), fleet.distributed_optimizer(sgd)

_, bias = layers.parameters()
biases = []
for factor in (1.0, 2.0, 3.0):
    model.train_batch([paddle.ones([4, 1]), paddle.full([4, 1], factor)], optimizer)
    biases.append(bias.detach().clone())
last_stage = paddle.concat(biases)
paddle.distributed.broadcast(last_stage, src=paddle.distributed.get_world_size() - 1)
print("the bias after each step is", last_stage.tolist())
paddle.distributed.barrier()
