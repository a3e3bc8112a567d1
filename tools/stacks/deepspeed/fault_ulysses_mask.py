"""Ulysses with sdpa attention silently ignores a sliding window.

uattn_wrapper in runtime/sequence_parallel/ulysses_sp.py discards the mask and relies on position_ids. sdpa reads
neither those nor the window, so it attends to every earlier token. Here the last token cannot see the first, so a
change to the first should not move the last one's logits.

Packed documents see each other for the same reason. That is a known limit, and not a fault: accelerate's guide to
sequence parallelism describes it, and advises Flash Attention.

With DeepSpeed 0.20.3 or 0.20.4, and transformers 5.27.1, leaving out the log:

    $ DS_ACCELERATOR=cpu torchrun --standalone --nproc-per-node 2 fault_ulysses_mask.py
    alone: 0.0000 leaks past the window, and 0.0000 between documents
    Ulysses: 0.0274 leaks past the window, and 0.0272 between documents
"""

import on_cpu
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from transformers import MistralConfig, MistralForCausalLM


def leak(window: int | None, positions: list[int], columns: slice) -> float:
    """How far the first token moves the last one's logits, when this rank takes those columns."""
    model.config.sliding_window = window
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8], [9, 2, 3, 4, 5, 6, 7, 8]])
    position_ids = torch.tensor([positions, positions])
    logits = model(tokens[:, columns], position_ids=position_ids[:, columns], use_cache=False).logits
    return (logits[0, -1] - logits[1, -1]).abs().max().item()


def report(label: str, columns: slice) -> None:
    through_window = leak(2, [0, 1, 2, 3, 4, 5, 6, 7], columns)
    across_documents = leak(None, [0, 1, 2, 0, 1, 2, 3, 4], columns)
    if dist.get_rank() == 1:
        print(f"{label}: {through_window:.4f} leaks past the window, and {across_documents:.4f} between documents")


on_cpu.start()
torch.manual_seed(0)
heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
shape = MistralConfig(vocab_size=16, hidden_size=32, intermediate_size=32, num_hidden_layers=1, **heads)
model = MistralForCausalLM(shape)
report("alone", slice(0, 8))
UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", sequence_parallel_size=2, micro_batch_size=2)
start = 4 * dist.get_rank()
report("Ulysses", slice(start, start + 4))
on_cpu.finish()
