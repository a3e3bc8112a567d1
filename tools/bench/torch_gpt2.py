"""The benchmark's GPT-2 in PyTorch: a pipeline's stage of it, which tp may split."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import nn

VOCAB_MULTIPLE = 64  # on a GPU, whose products are several times slower with an odd vocabulary


class Block(nn.Module):
    def __init__(self, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.head_dim = hidden // heads
        self.dropout = dropout
        self.ln_1 = nn.LayerNorm(hidden)
        self.ln_2 = nn.LayerNorm(hidden)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(hidden, 3 * hidden), "c_proj": nn.Linear(hidden, hidden)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(hidden, 4 * hidden), "c_proj": nn.Linear(4 * hidden, hidden)})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.attn.c_attn(self.ln_1(x)).chunk(3, dim=-1)
        heads = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in qkv)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, dropout_p=self.dropout)
        x = x + F.dropout(self.attn.c_proj(mixed.transpose(1, 2).flatten(2)), self.dropout)
        inner = F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh")
        return x + F.dropout(self.mlp.c_proj(inner), self.dropout)


class Stage(nn.Module):
    def __init__(self, c: SimpleNamespace, layers: range, vocab: int, dropout: float) -> None:
        super().__init__()
        self.first = layers.start == 0
        self.last = layers.stop == c.n_layer
        self.dropout = dropout
        if self.first:
            self.wte = nn.Embedding(vocab, c.n_embd)
            self.wpe = nn.Embedding(c.n_positions, c.n_embd)
        self.h = nn.ModuleDict({str(index): Block(c.n_embd, c.n_head, dropout) for index in layers})
        if self.last:
            self.ln_f = nn.LayerNorm(c.n_embd)
            self.head = nn.Linear(c.n_embd, vocab, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.first:
            x = F.dropout(self.wte(x) + self.wpe.weight, self.dropout)
        for block in self.h.values():
            x = block(x)
        return self.head(self.ln_f(x)) if self.last else x


def build(s: SimpleNamespace, config: SimpleNamespace, layers: range, tp_mesh: Any) -> Stage:
    """`s` has the run's settings."""
    padding = -config.vocab_size % VOCAB_MULTIPLE if s.device == "cuda" else 0
    with torch.device("meta"):
        model = Stage(config, layers, config.vocab_size + padding, s.dropout)
    state = {}
    for name in model.state_dict():
        with safe_open(Path(s.folder) / "model.safetensors", "pt") as file:
            value = file.get_tensor("transformer." + name.replace("head.", "wte."))
            if "c_attn" in name:  # each tp rank's q, k and v side by side
                value = value.unflatten(-1, (3, s.tp, -1)).transpose(-3, -2).flatten(-3)
            if name in ("wte.weight", "head.weight"):
                value = F.pad(value, (0, 0, 0, padding))
            value = value.T if ".c_" in name and value.ndim == 2 else value
            state[name] = value.clone(memory_format=torch.contiguous_format).to(s.device)
    model.load_state_dict(state, assign=True)
    if tp_mesh:
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = {
            "h.*.attn.c_attn": ColwiseParallel(),
            "h.*.mlp.c_fc": ColwiseParallel(),
            "h.*.*.c_proj": RowwiseParallel(),
        }
        plan |= {"wte": RowwiseParallel(input_layouts=Replicate())} if model.first else {}
        plan |= {"head": ColwiseParallel(use_local_output=s.pp > 1)} if model.last else {}
        parallelize_module(model, tp_mesh, plan, src_data_rank=None)
    if model.first and model.last:
        model.head.weight = model.wte.weight
    return model
