"""A float32 pipeline without ZeRO clips by stage 0's norm alone.

clip_grad_norm_ in runtime/utils.py counts a weight only on model-parallel rank 0, unless it is marked as split. That
is meant for tensor parallelism, but a pipeline's model-parallel rank counts its stages too. SGD at a rate of 1 should
move the weights by exactly the limit.

With DeepSpeed 0.20.3 or 0.20.4, leaving out the log:

    $ DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 fault_pipeline_clip.py
    ZeRO-1: the limit is 0.1, and the update's norm is 0.1000
    ZeRO-0: the limit is 0.1, and the update's norm is 0.1458
"""

import deepspeed
import on_cpu
import torch
import torch.distributed as dist

on_cpu.start()
for zero in (1, 0):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)]
    batch = (torch.randn(4, 8), 10 * torch.randn(4, 8))
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
    config = {
        "train_batch_size": 4,
        "gradient_clipping": 0.1,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    engine.train_batch(iter([batch]))
    after = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    squares = (after - before).square().sum()
    dist.all_reduce(squares)
    if dist.get_rank() == 0:
        print(f"ZeRO-{zero}: the limit is 0.1, and the update's norm is {squares.sqrt():.4f}")
on_cpu.finish()
