"""In bfloat16 without ZeRO or a pipeline, a torch optimizer takes one step on zero gradients before training begins.

FP16_UnfusedOptimizer.initialize_optimizer_states in runtime/fp16/unfused_optimizer.py does that to allocate the
moments, and does not undo it. The master weights decay once, and Adam's bias correction stays one step ahead. Adam's
first update should move each weight by the rate.

With DeepSpeed 0.20.3 or 0.20.4, leaving out the log:

    $ DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 1 fault_extra_step.py
    ZeRO-1: after one step at a rate of 1, Adam counts 1 and a weight moved 1.000
    ZeRO-0: after one step at a rate of 1, Adam counts 2 and a weight moved 0.742
"""

import deepspeed
import on_cpu
import torch

on_cpu.start()
for zero in (1, 0):
    model = torch.nn.Linear(8, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1)
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(torch.ones(1, 8).bfloat16()).sum())
    engine.step()
    (state,) = optimizer.state.values()
    moved = model.weight.abs().mean()
    print(f"ZeRO-{zero}: after one step at a rate of 1, Adam counts {state['step']:.0f} and a weight moved {moved:.3f}")
on_cpu.finish()
