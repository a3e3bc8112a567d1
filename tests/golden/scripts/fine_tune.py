"""Fine-tuning a pretrained model on Python's own manual. It knows nothing of mpar.

fine_tune.py MODEL PRECISION SEED
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, precision, seed = sys.argv[1:]
torch.manual_seed(int(seed))
text = torch.tensor(AutoTokenizer.from_pretrained(name)("\n".join(topics.values())[:100_000]).input_ids)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # in evaluation mode, so with no dropout
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

for _ in range(10):
    tokens = text[torch.randint(len(text) - 32, (2, 1)) + torch.arange(32)]
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
