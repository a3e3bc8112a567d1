"""The benchmark's Llama and Mixtral in PyTorch, with fused projections and tokens sorted by expert."""

from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn


class Weights:
    """A checkpoint's tensors whose names start with `prefix`."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str = "") -> None:
        self.tensors = tensors
        self.prefix = prefix

    def under(self, name: str) -> "Weights":
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def fused(self, *names: str) -> nn.Parameter:
        return nn.Parameter(torch.cat([self.tensors[f"{self.prefix}{name}.weight"] for name in names]))


class SwiGLU(nn.Module):
    def __init__(self, weights: Weights, gate: str, up: str, down: str) -> None:
        super().__init__()
        self.gate_and_up = weights.fused(gate, up)
        self.down = weights.fused(down)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = F.linear(x, self.gate_and_up).chunk(2, dim=-1)
        return F.linear(F.silu(gate) * up, self.down)


class Experts(nn.Module):
    def __init__(self, c: SimpleNamespace, weights: Weights) -> None:
        super().__init__()
        self.top_k = c.num_experts_per_tok
        self.router = weights.fused("gate")
        each = (weights.under(f"experts.{index}") for index in range(c.num_local_experts))
        self.experts = nn.ModuleList(SwiGLU(expert, "w1", "w3", "w2") for expert in each)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        logits, chosen = F.linear(rows, self.router).topk(self.top_k)  # [tokens, top_k]
        order = chosen.flatten().argsort()
        tokens = order // self.top_k
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        inputs = rows.index_select(0, tokens).split(counts)
        outputs = torch.cat([expert(own) for expert, own in zip(self.experts, inputs, strict=True)])
        weights = logits.softmax(dim=-1).flatten()[order, None]
        return torch.zeros_like(rows).index_add_(0, tokens, outputs * weights).view_as(x)


class Block(nn.Module):
    def __init__(self, c: SimpleNamespace, weights: Weights) -> None:
        super().__init__()
        self.c = c
        self.attention_gain = weights.fused("input_layernorm")
        self.qkv = weights.under("self_attn").fused("q_proj", "k_proj", "v_proj")
        self.out = weights.under("self_attn").fused("o_proj")
        self.mlp_gain = weights.fused("post_attention_layernorm")
        if c.model_type == "mixtral":
            self.mlp: nn.Module = Experts(c, weights.under("block_sparse_moe"))
        else:
            self.mlp = SwiGLU(weights.under("mlp"), "gate_proj", "up_proj", "down_proj")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        c = self.c
        counts = (c.num_attention_heads, c.num_key_value_heads, c.num_key_value_heads)
        qkv = F.linear(norm(x, self.attention_gain, c), self.qkv)
        q, k, v = qkv.unflatten(-1, (sum(counts), -1)).transpose(1, 2).split(counts, dim=1)  # [batch, heads, seq, dim]
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + F.linear(mixed.transpose(1, 2).flatten(2), self.out)
        return x + self.mlp(norm(x, self.mlp_gain, c))


class Llama(nn.Module):
    def __init__(self, c: SimpleNamespace, folder: Path) -> None:
        super().__init__()
        weights = Weights(load_file(folder / "model.safetensors"))
        self.c = c
        self.table = weights.fused("model.embed_tokens")
        self.h = nn.ModuleList(Block(c, weights.under(f"model.layers.{n}")) for n in range(c.num_hidden_layers))
        self.gain = weights.fused("model.norm")
        self.head = weights.fused("lm_head")
        dim = c.hidden_size // c.num_attention_heads
        angles = torch.outer(torch.arange(c.max_position_embeddings), c.rope_theta ** -(torch.arange(0, dim, 2) / dim))
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.table)
        for block in self.h:
            x = block(x, self.cos, self.sin)
        return F.linear(norm(x, self.gain, self.c), self.head)


def norm(x: Tensor, gain: Tensor, c: SimpleNamespace) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, c.rms_norm_eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
