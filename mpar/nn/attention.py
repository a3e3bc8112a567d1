"""Causal self-attention. Each tp rank has whole heads, so the attention itself needs no message.

    x  ->  column-parallel qkv  ->  softmax(scale * q k^T) v, in nn/core.py  ->  row-parallel out  ->  y

The exceptions have files of their own: nn/ring.py and nn/ulysses.py for cp, and nn/shared_heads.py for a large tp.
"""

import math
from collections.abc import Callable
from typing import Any

from mpar.arrays import Array, contiguous
from mpar.errors import UsageError
from mpar.nn.batch import MicroBatch
from mpar.nn.containers import Sequential
from mpar.nn.context import Context
from mpar.nn.core import Core, HeadShare
from mpar.nn.layer import Layer
from mpar.nn.norm import HeadNorms
from mpar.nn.ring import RingCore
from mpar.nn.rotary import Rotary, Turn
from mpar.nn.shared_heads import SharedHeads
from mpar.nn.ulysses import UlyssesCore

CP_CORES: dict[str, Callable[..., Layer]] = {"ring": RingCore, "ulysses": UlyssesCore}


class Attention(Layer):
    """[batch, seq/sp, hidden] -> the same.

    `qkv` gives all query heads, then the keys, then the values; unless it is a `ColumnParallelLinear`, give `head_dim`.
    `out` is, or ends in, a row-parallel layer.
    """

    def __init__(
        self,
        ctx: Context,
        name: str,
        qkv: Layer,
        out: Layer,
        *,
        heads: int,
        kv_heads: int | None = None,
        rotary: Rotary | None = None,
        scale: float | None = None,
        head_dim: int | None = None,
        window: int | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        kv_heads = kv_heads or heads
        if head_dim is None:
            head_dim = qkv.out_features // (heads + 2 * kv_heads)  # type: ignore[attr-defined]
        self.ctx = ctx
        self.ops = ctx.ops
        self.name = name
        self.qkv = qkv
        self.norms = norms
        self.rotary = rotary
        self.out = out
        self.scale = 1 / math.sqrt(head_dim) if scale is None else scale

        shared = None
        if kv_heads % ctx.tp.size == 0:
            share = HeadShare(ctx.tp.share(kv_heads), range(heads // kv_heads), head_dim)
        elif ctx.tp.size % kv_heads == 0 and heads % ctx.tp.size == 0:
            shared = SharedHeads(ctx, heads, kv_heads, head_dim)
            share = shared.share
        else:
            raise UsageError(f"{name}: {kv_heads} key heads do not split over tp={ctx.tp.size}")
        self.heads = share.heads

        # What only some models and layouts need is wrapped round the core, from the inside out.
        core_class = Core if ctx.cp.size == 1 else CP_CORES[ctx.cp_mode]
        self.core: Layer = core_class(ctx, name, share, self.scale, window)
        if rotary:
            self.core = Sequential(Turn(rotary, self.heads), self.core)
        if norms:
            norms.heads = self.heads
            self.core = Sequential(norms, self.core)
        if shared:
            self.core = Sequential(shared.inputs, self.core, shared.outputs)

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        qkv, for_qkv = self.qkv.forward(x, batch)  # [batch, seq, fused heads/tp]
        qkv = contiguous(qkv)  # a user's layer may return a view
        mixed, for_core = self.core.forward(qkv, batch)  # [batch, seq, heads/tp * dim]
        y, for_out = self.out.forward(mixed, batch)
        return y, (for_qkv, for_core, for_out)

    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        for_qkv, for_core, for_out = saved
        dmixed = self.out.backward(for_out, dy, batch)
        dqkv = self.core.backward(for_core, dmixed, batch)
        return self.qkv.backward(for_qkv, dqkv, batch)
