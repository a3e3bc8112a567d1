"""Embeddings. The token table is split by rows: each rank looks up the ids it has, and zeros for the rest."""

import numpy as np

from mpar.arrays import Array
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.layer import Layer
from mpar.nn.linear import SEQ


def local_ids(ids: Array, own: range) -> Array:
    """Each id's place in this rank's share of the vocabulary, or -1."""
    return np.where((ids >= own.start) & (ids < own.stop), ids - own.start, -1)


class VocabParallelEmbedding(Layer):
    """batch.inputs -> [batch, seq/sp, hidden]. As in PyTorch, looking up `padding_id` gives no gradient."""

    def __init__(
        self, ctx: Context, name: str, vocab: int, hidden: int, *, std: float = 0.02, padding_id: int | None = None
    ) -> None:
        self.ctx, self.ops, self.tp = ctx, ctx.ops, ctx.tp
        self.own, self.padding_id = ctx.tp.share(vocab), padding_id
        self.weight = ctx.parameter(f"{name}.weight", (vocab, hidden), split={"tp": 0}, std=std)

    def forward(self, x: None, batch: MicroBatch) -> tuple[Array, None]:
        xp, ids = self.ops.xp, local_ids(batch.inputs, self.own).ravel()
        tokens = np.flatnonzero(ids >= 0)
        rows = xp.zeros((ids.size, self.weight.shape[1]), self.ops.dtype)
        if tokens.size:
            rows[xp.asarray(tokens)] = self.weight.data[xp.asarray(ids[tokens])]
        partial = rows.reshape(*batch.inputs.shape, rows.shape[1])
        if self.ctx.sequence_parallel:
            return self.tp.reduce_scatter(partial, axis=SEQ, why="collect the embeddings"), None
        return self.tp.all_reduce(partial, why="collect the embeddings"), None

    def backward(self, saved: None, dy: Array, batch: MicroBatch) -> None:
        if self.weight.is_frozen:
            return
        if self.ctx.sequence_parallel:  # this rank's rows were used all along the sequence
            dy = self.tp.all_gather(dy, axis=SEQ, length=batch.length, why="gather the embeddings' gradient")
        ids = local_ids(batch.inputs, self.own)
        if self.padding_id is not None:
            ids[batch.inputs == self.padding_id] = -1
        batch.defer(lambda: self.ops.add_rows(self.weight.grad, ids, dy))


class PositionEmbedding(Layer):
    """Adds a learned row for each position to [batch, seq/sp, hidden]."""

    def __init__(self, ctx: Context, name: str, positions: int, hidden: int, *, std: float = 0.02) -> None:
        self.ctx = ctx
        self.weight = ctx.replicated(f"{name}.weight", (positions, hidden), std=std)

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, None]:
        positions = self._positions(batch)
        if isinstance(positions, range):
            return x + self.weight.data[positions.start : positions.stop], None
        return x + self.weight.data[self.ctx.ops.xp.asarray(positions)], None

    def backward(self, saved: None, dy: Array, batch: MicroBatch) -> Array:
        batch.defer(lambda: self._add_grad(dy, self._positions(batch)))
        return dy

    def _add_grad(self, dy: Array, positions: "range | Array") -> None:
        if isinstance(positions, range):
            grad = self.weight.grad[positions.start : positions.stop].reshape(-1)
            self.ctx.ops.add_token_sum(grad, dy.reshape(len(dy), grad.size))  # over the batch alone
        else:
            self.ctx.ops.add_rows(self.weight.grad, np.broadcast_to(positions, dy.shape[:2]), dy)

    def _positions(self, batch: MicroBatch) -> "range | Array":
        """A range; or, for packed documents or a ring's zigzag order, an array."""
        if batch.position_ids is None:
            return self.ctx.positions(batch)
        own = self.ctx.sp_share(batch)
        return batch.position_ids[:, own.start : own.stop]
