"""The loss in DeepSpeed's Ulysses tutorial makes the gradients sp times too large, while the loss itself is right.

The tutorial (ulysses-alst-sequence-parallelism) all-gathers the ranks' losses with a differentiable all_gather, whose
backward sums sp equal gradients. The engine then sums over the sp ranks again. Each rank should instead run backward
on its own share of the loss, as transformers' Trainer does.

With DeepSpeed 0.20.3 and transformers 5.27.1, leaving out the log:

    $ DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 fault_ulysses_tutorial_loss.py
    alone: loss 4.2460, gradient's norm 3.1423
    Ulysses: loss 4.2460, gradient's norm 6.2846
"""

import deepspeed
import on_cpu
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch.distributed.nn.functional import all_gather
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

on_cpu.start()
torch.manual_seed(0)
shape = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
model = LlamaForCausalLM(shape)
tokens, labels = torch.randint(64, (2, 1, 8))
loss = cross_entropy(model(tokens).logits[0], labels[0])
loss.backward()
norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
model.zero_grad()
if dist.get_rank() == 0:
    print(f"alone: loss {loss:.4f}, gradient's norm {norm:.4f}")

mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", sequence_parallel_size=2, micro_batch_size=1)
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config, mpu=mpu)
own = torch.arange(8).chunk(2)[dist.get_rank()]  # this rank's positions
logits = engine(tokens[:, own], position_ids=own.unsqueeze(0)).logits
losses = all_gather(cross_entropy(logits[0], labels[0, own]), group=mpu.get_sequence_parallel_group())
loss = sum(losses) / 2  # both ranks have as many targets
engine.backward(loss)
engine.step()
if dist.get_rank() == 0:
    print(f"Ulysses: loss {loss:.4f}, gradient's norm {engine.get_global_grad_norm():.4f}")
on_cpu.finish()
