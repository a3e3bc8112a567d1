"""transformers 5.27.1: the Trainer multiplies Mixtral's balance loss by accumulation steps x processes.

The model divides its cross-entropy by the targets of the whole step, so `Trainer.training_step` does not divide the
loss by the accumulation steps, and `Trainer.compute_loss` multiplies it by the processes. But the model has added a
balance loss that is a mean over one micro-batch.

The model adds that loss only with `output_router_logits=True`, which is not its default. The factor of the processes
needs `average_tokens_across_devices`, which is on by default, and is reported for Qwen3-MoE in
https://github.com/huggingface/transformers/issues/48690. This script shows the factor of the accumulation steps.
All its samples are the same, so the three losses should be equal.

$ python fault_balance_loss.py
accumulation 1: loss 3.6935
accumulation 2: loss 3.8958
accumulation 8: loss 5.1097
"""

import tempfile

import torch
from transformers import MixtralConfig, MixtralForCausalLM, PrinterCallback, Trainer, TrainingArguments

config = MixtralConfig(vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=8)
config.output_router_logits = True
config.router_aux_loss_coef = 0.1
tokens = torch.arange(16)
rows = [{"input_ids": tokens, "labels": tokens}] * 8

for accumulation in (1, 2, 8):
    torch.manual_seed(0)
    model = MixtralForCausalLM(config)
    arguments = TrainingArguments(tempfile.mkdtemp(), max_steps=1, use_cpu=True, disable_tqdm=True)
    arguments.per_device_train_batch_size = len(rows) // accumulation
    arguments.gradient_accumulation_steps = accumulation
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    print(f"accumulation {accumulation}: loss {trainer.train().training_loss:.4f}")
