"""accelerate's usual loop, on rows that are padded on the left. It knows nothing of mpar."""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, Qwen2Config

fault = "".join(sys.argv[1:])
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
model = AutoModelForCausalLM.from_config(Qwen2Config(vocab_size=64, num_hidden_layers=2, **sizes))
rows = []
for padding in torch.randint(6, (64,)):
    tokens, places = torch.randint(64, (12,)), torch.arange(12) - padding
    row = {"input_ids": tokens, "attention_mask": (places >= 0).long(), "position_ids": places.clamp(min=0)}
    rows.append(row | {"labels": tokens.where(places > 0, -100)})
loader = torch.utils.data.DataLoader(rows, batch_size=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3), loader)

for batch in loader:
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss / 2 if fault == "divided_twice" else loss)
        if accelerator.sync_gradients or fault == "clip_each_micro_batch":
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
