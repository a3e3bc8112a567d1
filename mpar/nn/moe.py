"""A mixture of experts, as in Mixtral. No token is dropped.

    route -> sort by expert -> all-to-all -> experts -> all-reduce over tp -> all-to-all -> weigh and add

The experts are shared out over the `ep` group and each is split over tp. Backward retraces the same
two all-to-alls, since the gradient of a move is the opposite move. Every rank makes every call, even
with no rows to give or take.
"""

from functools import reduce
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.layout.blocks import shard_range
from mpar.nn.batch import MicroBatch
from mpar.nn.layer import Context, Layer
from mpar.nn.linear import SEQ, ColumnParallelLinear, RowParallelLinear
from mpar.nn.router import Router
from mpar.ops.primitives import rows_of


class Route:
    """The way from (token, choice) rows on this rank to the experts' ranks, and back."""

    def __init__(self, ep: Group, xp: Any, chosen: Array, experts: int) -> None:
        self.ep, sequences = ep, len(chosen)
        cell = (chosen * sequences + np.arange(sequences)[:, None, None]).ravel()
        counts = np.bincount(cell, minlength=experts * sequences).reshape(experts, sequences)
        shares, own = [shard_range(experts, ep.size, rank) for rank in range(ep.size)], ep.share(experts)
        coming = ep.host.all_to_all(
            counts, send_rows=[len(share) for share in shares], recv_rows=[len(own)] * ep.size, why="count the tokens"
        ).reshape(ep.size, len(own), sequences)
        self.sent = [int(counts[share.start : share.stop].sum()) for share in shares]
        self.received = coming.sum(axis=(1, 2)).tolist()
        # For each of this rank's experts: how many rows each sequence sent it, and where its rows are.
        self.lengths = [coming[:, expert].ravel().tolist() for expert in range(len(own))]
        ends = np.cumsum(coming.sum(axis=(0, 2))).tolist()
        self.rows = [slice(end - sum(lengths), end) for end, lengths in zip(ends, self.lengths, strict=True)]
        arrival_expert = np.repeat(np.tile(np.arange(len(own)), ep.size), coming.sum(axis=2).ravel())
        leave, arrive = np.argsort(cell, kind="stable"), np.argsort(arrival_expert, kind="stable")
        self.leave, self.unleave, self.arrive, self.unarrive = (
            xp.asarray(order) for order in (leave, np.argsort(leave), arrive, np.argsort(arrive))
        )

    def to_experts(self, rows: Array, why: str) -> Array:
        arrived = self.ep.all_to_all(rows[self.leave], send_rows=self.sent, recv_rows=self.received, why=why)
        return arrived[self.arrive]

    def from_experts(self, rows: Array, why: str) -> Array:
        returned = self.ep.all_to_all(rows[self.unarrive], send_rows=self.received, recv_rows=self.sent, why=why)
        return returned[self.unleave]


class MixtureOfExperts(Layer):
    """[batch, seq/sp, hidden] -> the same. The experts are SwiGLU MLPs without biases."""

    def __init__(
        self,
        ctx: Context,
        name: str,
        hidden: int,
        ffn: int,
        experts: int,
        top_k: int,
        *,
        std: float = 0.02,
        balance: float = 0.0,
    ) -> None:
        self.ctx, self.ops, self.tp, self.ffn = ctx, ctx.ops, ctx.tp, ffn
        self.router = Router(ctx, f"{name}.gate", hidden, experts, top_k, std=std, balance=balance)
        self.experts = []
        for index in ctx.ep.share(experts):
            at = f"{name}.experts.{index}"
            fused = [(f"{at}.w1", ffn), (f"{at}.w3", ffn)]
            up = ColumnParallelLinear(ctx, hidden, fused, bias=False, std=std, expert=index)
            down = RowParallelLinear(ctx, f"{at}.w2", ffn, hidden, bias=False, std=std, expert=index)
            self.experts.append((up, down))

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        ops, top_k = self.ops, self.router.top_k
        if self.ctx.sequence_parallel:
            x = self.tp.all_gather(x, axis=SEQ, length=batch.length, why="gather the sequence")
        (chosen, weights), for_router = self.router.forward(x, batch)
        route = Route(self.ctx.ep, ops.xp, chosen, self.router.experts)
        inputs = route.to_experts(ops.xp.repeat(rows_of(x), top_k, axis=0), "send tokens to their experts")
        partials, for_experts = [], []
        for (up, down), rows in zip(self.experts, route.rows, strict=True):
            inner, slope = ops.swiglu(ops.matmul(inputs[rows], up.matrix), None)
            partials.append(ops.matmul(inner, down.matrix, split=self.tp, length=self.ffn))
            for_experts.append((inputs[rows], inner, slope))
        outputs = self._summed(partials, inputs, "sum the experts' partial products")
        outputs = route.from_experts(outputs, "return the experts' outputs").reshape(*chosen.shape, -1)
        y = self._over_choices(ops.wide(outputs) * weights[..., None])
        return self._own_share(y, batch), (for_router, route, for_experts, outputs, weights)

    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        for_router, route, for_experts, outputs, weights = saved
        ops = self.ops
        if self.ctx.sequence_parallel:
            dy = self.tp.all_gather(dy, axis=SEQ, length=batch.length, why="gather the output's gradient")
        dy = ops.wide(dy)[:, :, None]
        dx = self.router.backward(for_router, ops.dot(ops.wide(outputs), dy)[..., 0], batch)
        doutputs = route.to_experts(rows_of(ops.narrow(dy * weights[..., None])), "send gradients to the experts")
        partials = []
        for (up, down), rows, lengths, (inputs, inner, slope) in zip(
            self.experts, route.rows, route.lengths, for_experts, strict=True
        ):
            down.add_weight_grad(inner, doutputs[rows], lengths)
            dinner = ops.activation_backward(slope, ops.matmul(doutputs[rows], down.matrix.T))
            up.add_weight_grad(inputs, dinner, lengths)
            partials.append(ops.matmul(dinner, up.matrix.T, split=self.tp, length=2 * self.ffn))
        dinputs = self._summed(partials, doutputs, "sum the gradient of the experts' input")
        dinputs = route.from_experts(dinputs, "return the tokens' gradients").reshape(outputs.shape)
        return self._own_share(ops.wide(dx) + self._over_choices(ops.wide(dinputs)), batch)

    def _summed(self, partials: list[Array], no_rows: Array, why: str) -> Array:
        """One all-reduce for all of this rank's experts. The ranks of a tp group have the same ones, or none."""
        if not partials:
            return no_rows
        return self.ops.finish(self.tp.all_reduce(self.ops.xp.concatenate(partials, axis=-2), why=why))

    def _over_choices(self, terms: Array) -> Array:
        """The sum over axis 2 of [batch, seq, top_k, hidden], best choice first on every layout."""
        return reduce(self.ops.xp.add, (terms[:, :, choice] for choice in range(terms.shape[2])))

    def _own_share(self, whole: Array, batch: MicroBatch) -> Array:
        own = self.ctx.positions(batch)
        return self.ops.xp.ascontiguousarray(self.ops.narrow(whole[:, own.start : own.stop]))
