"""Paddle 3.3.1's train_batch never reduces the gradients of a one-stage PipelineLayer under data parallelism alone.

`fleet.distributed_model` (fleet/model.py, line 171) wraps it in NoPipelineParallel, which broadcasts the weights
over dp and reduces nothing. The optimizer (hybrid_parallel_optimizer.py, line 315) leaves that to a DataParallel
wrapper, which is not there. So each replica trains by itself, unless the caller reduces the gradients.
Paddle accepts this layout without an error, but may not mean to support it.

The replicas' gradients here are 1 and 2, so both weights must go from 0 to -1.5.

With LAUNCH for `python -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node`:

    $ LAUNCH 2 fault_unreduced_replicas.py
    the replicas' weights are [-1.0, -2.0]
"""

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

paddle.distributed.ParallelEnv.device_id = 0  # only a build for an accelerator sets it
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 2}
fleet.init(is_collective=True, strategy=strategy)

linear = LayerDesc(nn.Linear, 1, 1, weight_attr=nn.initializer.Constant(0), bias_attr=False)
layers = PipelineLayer([linear], num_stages=1, loss_fn=lambda output, _: output.sum())
(weight,) = layers.parameters()
sgd = paddle.optimizer.SGD(1.0, parameters=[weight])
model, optimizer = fleet.distributed_model(layers), fleet.distributed_optimizer(sgd)

x = paddle.full([1, 1], 1.0 + paddle.distributed.get_rank())
model.train_batch([x, x], optimizer)
weights = []
paddle.distributed.all_gather(weights, weight.detach())
print("the replicas' weights are", [copy.item() for copy in weights])
