"""In DeepSpeed 0.20.3, AutoTP in bfloat16 without ZeRO, under a torch optimizer, clips by tp rank 0's norm alone.

FP16_UnfusedOptimizer.step in runtime/fp16/unfused_optimizer.py gives get_weight_norm the gradients, but the marks that
say which tensors are split are on the weights. So every other tp rank takes its shards for copies and leaves them out.
DeepSpeed 0.20.4 has fixed this, and clips by 4.069 in both cases.

With DeepSpeed 0.20.3 and transformers 5.27.1, leaving out the log:

    $ DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 fault_autotp_clip.py
    ZeRO-1: the gradient's norm is 4.071, and it clips by 4.069
    ZeRO-0: the gradient's norm is 4.071, and it clips by 3.314
"""

import deepspeed
import on_cpu
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

on_cpu.start()
for zero in (1, 0):
    torch.manual_seed(0)
    shape = LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
    model = LlamaForCausalLM(shape)
    tokens = torch.randint(64, (1, 16))
    model(tokens, labels=tokens).loss.backward()
    true_norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    model.zero_grad()

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 10_000},
        "tensor_parallel": {"autotp_size": 2, "tp": {"tp_grain_size": 1}},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    used_norm = engine.get_global_grad_norm()
    if dist.get_rank() == 0:
        print(f"ZeRO-{zero}: the gradient's norm is {true_norm:.3f}, and it clips by {used_norm:.3f}")
on_cpu.finish()
