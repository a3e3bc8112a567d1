"""tp above the number of key/value heads, where several ranks have query heads that need the same keys.

The projection stays split evenly, so each weight has one holder, and counts once in the norm and in a checkpoint.
A rank computes some columns of a key head, and the ranks that share the head put it together. 2 key heads on tp 4:

    rank            0       1       2       3
    computes        k0[:h]  k0[h:]  k1[:h]  k1[h:]
    attends with    k0      k0      k1      k1

Each of them then has a part of the head's gradient, so backward sums those parts, onto the ranks of the columns.
"""

from collections.abc import Sequence

from mpar.arrays import Array
from mpar.layout.blocks import shard_range
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.core import HeadShare
from mpar.nn.layer import Layer


class Columns(Layer):
    """Moves the last axis of an array between tp ranks. Rank r has columns `held[r]` and needs `needed[r]`."""

    def __init__(
        self, ctx: Context, held: Sequence[Sequence[range]], needed: Sequence[Sequence[range]], whys: tuple[str, str]
    ) -> None:
        """There is a list of ranges for each section of the array, such as queries, keys and values."""
        self.ops, self.tp = ctx.ops, ctx.tp
        self.why, self.why_backward = whys
        self.held_width, self.leaving = self._overlaps(held, needed)
        self.needed_width, self.coming = self._overlaps(needed, held)

    def _overlaps(
        self, ours: Sequence[Sequence[range]], theirs: Sequence[Sequence[range]]
    ) -> tuple[int, list[tuple[slice, int]]]:
        """The width of this rank's array, and each stretch of it that some rank has in `theirs`."""
        found, start = [], 0
        for our_section, their_section in zip(ours, theirs, strict=True):
            own = our_section[self.tp.rank]
            for peer, other in enumerate(their_section):
                low, high = max(own.start, other.start), min(own.stop, other.stop)
                if low < high:
                    found.append((slice(start + low - own.start, start + high - own.start), peer))
            start += len(own)
        return start, found

    def forward(self, held: Array, batch: MicroBatch) -> tuple[Array, None]:
        needed = self.ops.xp.empty((*held.shape[:-1], self.needed_width), held.dtype)
        sends = [(held[..., columns], peer) for columns, peer in self.leaving]
        recvs = [(needed[..., columns], peer) for columns, peer in self.coming]
        self.tp.exchange(sends, recvs, why=self.why)
        return needed, None

    def backward(self, saved: None, needed: Array, batch: MicroBatch) -> Array:
        """A column that went to several ranks gets the sum of what they return."""
        xp = self.ops.xp
        total = xp.zeros((*needed.shape[:-1], self.held_width), self.ops.wide_dtype)
        sends = [(needed[..., columns], peer) for columns, peer in self.coming]
        recvs = [(xp.empty(total[..., columns].shape, needed.dtype), peer) for columns, peer in self.leaving]
        self.tp.exchange(sends, recvs, why=self.why_backward)
        for (columns, _), (part, _) in zip(self.leaving, recvs, strict=True):
            total[..., columns] += self.ops.wide(part)
        return self.ops.narrow(total)


class SharedHeads:
    """This rank attends with the heads in `share`. `inputs` brings it those, and `outputs` returns the results."""

    def __init__(self, ctx: Context, heads: int, kv_heads: int, dim: int) -> None:
        ranks, group, sharers = range(ctx.tp.size), heads // kv_heads, ctx.tp.size // kv_heads
        shares = []
        for rank in ranks:
            head, place = divmod(rank, sharers)
            if not ctx.ops.is_exact:
                shares.append(HeadShare(range(head, head + 1), shard_range(group, sharers, place), dim))
            else:  # a key's gradient is rounded once for all its query heads, so the first sharer attends for all
                count = 1 if place == 0 else 0
                shares.append(HeadShare(range(head, head + count), range(group), dim))
        self.share = shares[ctx.tp.rank]

        projected_queries = [shard_range(heads * dim, len(ranks), rank) for rank in ranks]
        projected_keys = [shard_range(kv_heads * dim, len(ranks), rank) for rank in ranks]
        queries, keys = [], []
        for share in shares:
            first_query = (share.kv.start * group + share.group.start) * dim
            queries.append(range(first_query, first_query + share.query_width))
            keys.append(range(share.kv.start * dim, share.kv.stop * dim))
        whys = ("put the shared heads together", "sum the shared heads' gradients")
        self.inputs = Columns(ctx, [projected_queries, projected_keys, projected_keys], [queries, keys, keys], whys)
        whys = ("return the shared heads' outputs", "collect the gradient of the shared heads' outputs")
        self.outputs = Columns(ctx, [queries], [projected_queries], whys)  # only exact mode sends anything here
