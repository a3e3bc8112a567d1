"""Causal self-attention. Each tp rank has whole heads, so the attention itself needs no message."""

import math
from typing import Any

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.nn.batch import MicroBatch
from mpar.nn.layer import Context, Layer
from mpar.nn.linear import ColumnParallelLinear
from mpar.nn.rotary import Rotary
from mpar.ops.attention import Heads


class Attention(Layer):
    """[batch, seq/sp, hidden] -> the same.

    `qkv` gives all query heads, then the keys, then the values. `out` is, or ends in, a row-parallel layer.
    """

    def __init__(
        self,
        ctx: Context,
        name: str,
        qkv: ColumnParallelLinear,
        out: Layer,
        *,
        heads: int,
        kv_heads: int | None = None,
        rotary: Rotary | None = None,
        scale: float | None = None,
    ) -> None:
        kv_heads = kv_heads or heads
        head_dim = qkv.out_features // (heads + 2 * kv_heads)
        if kv_heads % ctx.tp.size:
            raise UsageError(f"{name}: {kv_heads} key heads do not split over tp={ctx.tp.size}")
        self.ctx, self.ops, self.name = ctx, ctx.ops, name
        self.qkv, self.out, self.rotary = qkv, out, rotary
        self.heads = Heads(kv_heads // ctx.tp.size, heads // kv_heads, head_dim)
        self.own_kv = ctx.tp.share(kv_heads)
        self.scale = 1 / math.sqrt(head_dim) if scale is None else scale

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        qkv, for_qkv = self.qkv.forward(x, batch)  # [batch, seq, fused heads/tp]
        if self.rotary:
            cos, sin, _ = self.rotary.tables(batch.length)
            self.ops.rotate(qkv, self.heads, cos, sin)
        noise = self.ctx.noise(self.name, batch, self.own_kv, range(self.heads.group), range(batch.length))
        mixed, for_core = self.ops.attention(qkv, self.heads, self.scale, noise)  # [batch, seq, heads/tp * dim]
        y, for_out = self.out.forward(mixed, batch)
        return y, (for_qkv, for_core, noise, for_out)

    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        for_qkv, for_core, noise, for_out = saved
        dmixed = self.out.backward(for_out, dy, batch)
        dqkv = self.ops.attention_backward(for_core, dmixed, self.heads, self.scale, noise)
        if self.rotary:
            cos, _, minus_sin = self.rotary.tables(batch.length)
            self.ops.rotate(dqkv, self.heads, cos, minus_sin)
        return self.qkv.backward(for_qkv, dqkv, batch)
