"""A bfloat16 ZeRO-1 pipeline with float32 gradients and an offloaded optimizer never sums a tied weight's gradient.

ZeRO-1 then moves each gradient to `grad_accum` and sets `grad` to None (_fill_param_grad_accum_attribute in
runtime/zero/stage_1_and_2.py), and _exec_reduce_tied_grads in runtime/pipe/engine.py passes over a `grad` of None.
So the two copies drift apart. Without the offload, bfloat16 takes another path, which sums them.

With DeepSpeed 0.20.3 or 0.20.4, leaving out the log:

    $ DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 fault_tied_gradient.py
    bf16 gradients: after 10 steps the tied copies differ by 0.0000
    fp32 gradients: after 10 steps the tied copies differ by 0.1975
"""

import deepspeed
import on_cpu
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec

on_cpu.start()
for accumulation_type in ("bf16", "fp32"):
    torch.manual_seed(0)
    batch = (torch.randn(4, 8).bfloat16(), torch.randn(4, 8).bfloat16())
    layers = [TiedLayerSpec("tied", torch.nn.Linear, 8, 8, bias=False) for _ in range(2)]
    model = PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
    offload = {"device": "cpu", "pin_memory": False}
    config = {
        "train_batch_size": 4,
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": accumulation_type},
        "zero_optimization": {"stage": 1, "offload_optimizer": offload, "reduce_bucket_size": 1000},
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(10):
        engine.train_batch(iter([batch]))
    copies = [torch.empty(8, 8), torch.empty(8, 8)]
    dist.all_gather(copies, model.tied_modules["tied"].weight.detach().float())
    if dist.get_rank() == 0:
        gap = (copies[0] - copies[1]).abs().max()
        print(f"{accumulation_type} gradients: after 10 steps the tied copies differ by {gap:.4f}")
on_cpu.finish()
