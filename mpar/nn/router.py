"""Mixtral's router: which experts a token goes to, and with what weights."""

from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.nn.batch import MicroBatch
from mpar.nn.layer import Context, Layer


class Router(Layer):
    """[batch, seq, hidden] -> (experts on the host, their weights), each [batch, seq, top_k].

    Every tp rank routes the whole sequence, with the same result, so nothing is sent.

    With `balance`, each sequence adds to the loss `balance * experts * sum(f * p)` over the number of
    sequences, where f is an expert's picks per token and p its mean probability. It is taken per
    sequence so that it does not depend on which sequences share a micro-batch.
    """

    def __init__(
        self, ctx: Context, name: str, hidden: int, experts: int, top_k: int, *, std: float, balance: float
    ) -> None:
        self.ops, self.tp, self.cp = ctx.ops, ctx.tp, ctx.cp
        self.experts, self.top_k, self.balance = experts, top_k, balance
        self.weight = ctx.parameter(f"{name}.weight", (experts, hidden), std=std)

    def forward(self, x: Array, batch: MicroBatch) -> tuple[tuple[Array, Array], Any]:
        ops, xp = self.ops, self.ops.xp
        logits = ops.wide(ops.matmul(x, self.weight.data.T))
        probs = ops.exp(logits - logits.max(axis=-1, keepdims=True))
        probs /= ops.sum(probs)
        # The host needs the choice to size the messages. A tie goes to the lower index.
        chosen = np.argsort(-self.tp.read(probs), axis=-1, kind="stable")[..., : self.top_k]
        top = xp.take_along_axis(probs, xp.asarray(chosen), axis=-1)
        weights = top / ops.sum(top)
        pressure = None
        if self.balance and batch.training:
            pressure = xp.asarray(self._pressure(chosen, batch).astype(ops.wide_dtype))
            if self.tp.rank == 0:
                ops.add_loss(batch.loss, ops.dot(probs, pressure), batch.global_rows * batch.whole_length)
        return (chosen, weights), (x, probs, chosen, weights, pressure)

    def backward(self, saved: Any, dweights: Array, batch: MicroBatch) -> Array:
        x, probs, chosen, weights, pressure = saved
        ops, xp = self.ops, self.ops.xp
        # The weights are a softmax over the chosen logits alone.
        dchosen = weights * (dweights - ops.dot(weights, dweights))
        dlogits = xp.zeros_like(probs)
        xp.put_along_axis(dlogits, xp.asarray(chosen), dchosen, axis=-1)
        if pressure is not None:
            dlogits += probs * (pressure - ops.dot(probs, pressure)) * batch.grad_scale
        dlogits = ops.narrow(dlogits)
        batch.defer(lambda: ops.add_weight_grad(self.weight.grad, dlogits, x))
        return ops.matmul(dlogits, self.weight.data)

    def _pressure(self, chosen: Array, batch: MicroBatch) -> Array:
        """[batch, seq, experts]: the balance loss is the sum of this times the probabilities."""
        lengths = np.full(len(chosen), batch.whole_length) if batch.lengths is None else batch.lengths
        is_real = (batch.positions < lengths[:, None])[..., None]  # [batch, seq, 1]: not padding
        is_picked = (chosen[..., None] == np.arange(self.experts)).any(axis=2)  # [batch, seq, experts]
        picks = (is_picked & is_real).sum(axis=1, keepdims=True)  # [batch, 1, experts]
        picks = self.cp.host.all_reduce(picks, why="count each sequence's picks")
        squares = np.maximum(lengths * lengths, 1)[:, None, None]  # both f and p are means over the sequence
        return is_real * picks / squares * (self.balance * self.experts / batch.global_rows)
