"""Take a golden pack through a plain PyTorch loop, and record what it computes.

python -m mpar.golden write pack --thorough --model tiny-llama --seq_len 16
python examples/referee_pytorch.py pack dump
python -m mpar.golden compare pack dump
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from mpar.golden import Dump, Reference

pack, dump = Reference(sys.argv[1]), Dump(sys.argv[2])
model = AutoModelForCausalLM.from_pretrained(pack.init, dtype=torch.float32)
optimizer = torch.optim.AdamW(pack.adamw_groups(model.parameters()))
for step in pack.steps(torch.tensor):
    logits = model(**step.inputs, use_cache=False).logits
    torch.autograd.backward(torch.nn.functional.cross_entropy(logits.flatten(0, 1), step.labels.flatten()))
    dump.add_gradients(model)
    torch.nn.utils.clip_grad_norm_(model.parameters(), pack.options["max_grad_norm"] or torch.inf)
    for group in optimizer.param_groups:
        group["lr"] = step.learning_rate
    optimizer.step()
    optimizer.zero_grad()
    dump.add_state(model, optimizer)
    dump.save(step.number)
