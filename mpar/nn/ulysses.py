"""Context parallelism by heads (Ulysses). An all-to-all trades a part of the sequence for a part of the heads.

    [seq/cp, heads]  --all-to-all->  [seq, heads/cp]  --attention->  [seq, heads/cp]  --all-to-all->  [seq/cp, heads]

The attention in the middle is the ordinary one, on the same numbers as on one rank. Backward makes the same two trades.
A key head goes with all its query heads, so with fewer key heads than ranks, some ranks get none.
"""

from typing import Any

from mpar.arrays import Array
from mpar.layout.blocks import shard_range
from mpar.layout.sequence import sequence_runs
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.core import Core, HeadShare, check_is_cut
from mpar.nn.layer import Layer


class UlyssesCore(Layer):
    """[batch, seq/cp, fused heads] -> [batch, seq/cp, query heads * dim]"""

    def __init__(self, ctx: Context, name: str, share: HeadShare, scale: float, window: int | None) -> None:
        self.xp, self.cp = ctx.ops.xp, ctx.cp
        self.kv_of = [shard_range(len(share.kv), self.cp.size, peer) for peer in range(self.cp.size)]
        own = self.kv_of[self.cp.rank]
        self.core = Core(ctx, name, share._replace(kv=share.kv[own.start : own.stop]), scale, window)
        # An array's columns are in sections. These are each section's columns for one key head.
        self.queries = [len(share.group) * share.dim]
        self.fused = [*self.queries, share.dim, share.dim]

    def forward(self, qkv: Array, batch: MicroBatch) -> tuple[Array, Any]:
        check_is_cut(self.core.name, batch)
        qkv = self._to_heads(qkv, self.fused, batch, why="trade tokens for heads")
        mixed, saved = self.core.forward(qkv, batch)
        return self._to_tokens(mixed, self.queries, batch, why="trade the output's heads for tokens"), saved

    def backward(self, saved: Any, dmixed: Array, batch: MicroBatch) -> Array:
        dmixed = self._to_heads(dmixed, self.queries, batch, why="trade the gradient's tokens for heads")
        dqkv = self.core.backward(saved, dmixed, batch)
        return self._to_tokens(dqkv, self.fused, batch, why="trade the gradient's heads for tokens")

    def _to_heads(self, by_tokens: Array, sections: list[int], batch: MicroBatch, why: str) -> Array:
        shape = (len(by_tokens), batch.whole_length, self.core.heads.kv * sum(sections))
        by_heads = self.xp.empty(shape, by_tokens.dtype)
        sends, recvs = self._heads_of_each(by_tokens, sections), self._tokens_of_each(by_heads, sections)
        self.cp.start_exchange(sends, recvs, why=why, op="all_to_all").wait()
        return by_heads

    def _to_tokens(self, by_heads: Array, sections: list[int], batch: MicroBatch, why: str) -> Array:
        shape = (len(by_heads), batch.length, self.kv_of[-1].stop * sum(sections))
        by_tokens = self.xp.empty(shape, by_heads.dtype)
        sends, recvs = self._tokens_of_each(by_heads, sections), self._heads_of_each(by_tokens, sections)
        self.cp.start_exchange(sends, recvs, why=why, op="all_to_all").wait()
        return by_tokens

    # The two ends of a trade, as (view, peer) for each peer and section.

    def _heads_of_each(self, by_tokens: Array, sections: list[int]) -> list[tuple[Array, int]]:
        views, start = [], 0
        for width in sections:
            for peer, kv in enumerate(self.kv_of):
                views.append((by_tokens[..., start + kv.start * width : start + kv.stop * width], peer))
            start += self.kv_of[-1].stop * width
        return views

    def _tokens_of_each(self, by_heads: Array, sections: list[int]) -> list[tuple[Array, int]]:
        views, start = [], 0
        for width in sections:
            stop = start + self.core.heads.kv * width
            for peer in range(self.cp.size):
                (run,) = sequence_runs(by_heads.shape[1], self.cp.size, peer, zigzag=False)
                views.append((by_heads[:, run.start : run.stop, start:stop], peer))
            start = stop
        return views
