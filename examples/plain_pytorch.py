"""An ordinary PyTorch loop that knows nothing of mpar, to try `golden record` on.

python -m mpar.golden record recording examples/plain_pytorch.py
python -m mpar.golden compare recording
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

MICRO_BATCHES = 2

torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(100):
    for _ in range(MICRO_BATCHES):
        tokens = torch.randint(config.vocab_size, (4, 32))  # [batch, seq]
        labels = tokens.where(torch.rand(tokens.shape) < 0.8, -100)
        loss = model(input_ids=tokens, labels=labels).loss
        (loss / MICRO_BATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.4f}")
