"""A mixture of experts, as in Mixtral. No token is dropped.

    route -> sort by expert -> all-to-all -> experts -> all-reduce over tp -> all-to-all -> weigh and add

The experts are shared out over the `ep` group and each is split over tp. Backward retraces the same
two all-to-alls, since the gradient of a move is the opposite move. Every rank makes every call, even
with no rows to give or take.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.dispatch import Route
from mpar.nn.layer import Layer
from mpar.nn.linear import SEQ, ColumnParallelLinear, RowParallelLinear
from mpar.nn.router import Router
from mpar.ops.primitives import rows_of


class ExpertNames(NamedTuple):
    """What a model calls the layer's weights, after the layer's own name. `{}` stands for an expert's number."""

    router: str = "gate"
    gate: str = "experts.{}.w1"
    up: str = "experts.{}.w3"
    down: str = "experts.{}.w2"


class MixtureOfExperts(Layer):
    """[batch, seq/sp, hidden] -> the same. Experts are SwiGLU MLPs without biases. The default router is Mixtral's."""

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
        names: ExpertNames | None = None,
        router: Router | None = None,
    ) -> None:
        self.ctx, self.ops, self.tp, self.ffn = ctx, ctx.ops, ctx.tp, ffn
        names = names or ExpertNames()
        self.router = router or Router(ctx, f"{name}.{names.router}", hidden, experts, top_k, std=std, balance=balance)
        if (self.router.experts, self.router.top_k) != (experts, top_k) or balance not in (0, self.router.balance):
            raise UsageError(f"{name}: its router must have the same `experts`, `top_k` and `balance`")
        self.experts = []
        for index in ctx.ep.share(experts):
            fused = [(f"{name}.{part.format(index)}", ffn) for part in (names.gate, names.up)]
            down_name = f"{name}.{names.down.format(index)}"
            up = ColumnParallelLinear(ctx, hidden, fused, bias=False, std=std, expert=index)
            down = RowParallelLinear(ctx, down_name, ffn, hidden, bias=False, std=std, expert=index)
            self.experts.append((up, down))

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        ops = self.ops
        if self.ctx.sequence_parallel:
            x = self.tp.all_gather(x, axis=SEQ, length=batch.length, why="gather the sequence")
        (chosen, weights), for_router = self.router.forward(x, batch)  # each [batch, seq, top_k]
        route = Route(self.ctx.ep, ops.xp, chosen, self.router.experts)
        inputs = route.to_experts(rows_of(x), "send tokens to their experts", repeats=self.router.top_k)

        partials, for_experts = [], []
        for (up, down), rows in zip(self.experts, route.rows, strict=True):
            inner, derivative = ops.swiglu(ops.matmul(inputs[rows], up.matrix), None)  # [rows, ffn/tp]
            partials.append(ops.matmul(inner, down.matrix, split=self.tp, length=self.ffn))
            for_experts.append((inputs[rows], inner, derivative))
        outputs = self._summed(partials, inputs, "sum the experts' partial products")

        outputs = route.from_experts(outputs, "return the experts' outputs")
        outputs = outputs.reshape(*chosen.shape, x.shape[-1])  # [batch, seq, top_k, hidden]
        y = self._over_choices(ops.wide(outputs) * weights[..., None])
        return self._own_share(y, batch), (for_router, route, for_experts, outputs, weights)

    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        for_router, route, for_experts, outputs, weights = saved
        ops = self.ops
        if self.ctx.sequence_parallel:
            dy = self.tp.all_gather(dy, axis=SEQ, length=batch.length, why="gather the output's gradient")
        dy = ops.wide(dy)[:, :, None]  # [batch, seq, 1, hidden]
        dweights = ops.dot(ops.wide(outputs), dy)[..., 0]
        dx_of_router = self.router.backward(for_router, dweights, batch)
        doutputs = rows_of(ops.narrow(dy * weights[..., None]))
        doutputs = route.to_experts(doutputs, "send gradients to the experts")

        partials = []
        for index, (up, down) in enumerate(self.experts):
            inputs, inner, derivative = for_experts[index]
            doutput, lengths = doutputs[route.rows[index]], route.lengths[index]  # exact mode sums by sequence
            batch.defer(partial(down.add_weight_grad, inner, doutput, lengths))
            dinner = ops.activation_backward(derivative, ops.matmul(doutput, down.matrix.T))
            batch.defer(partial(up.add_weight_grad, inputs, dinner, lengths))
            partials.append(ops.matmul(dinner, up.matrix.T, split=self.tp, length=2 * self.ffn))
        dinputs = self._summed(partials, doutputs, "sum the gradient of the experts' input")

        dinputs = route.from_experts(dinputs, "return the tokens' gradients").reshape(outputs.shape)
        dx = ops.wide(dx_of_router) + self._over_choices(ops.wide(dinputs))
        return self._own_share(dx, batch)

    def _summed(self, partials: list[Array], no_rows: Array, why: str) -> Array:
        """One all-reduce for all of this rank's experts. The ranks of a tp group have the same ones, or none."""
        if not partials:
            return no_rows
        return self.ops.finish(self.tp.all_reduce(self.ops.xp.concatenate(partials, axis=-2), why=why))

    def _over_choices(self, terms: Array) -> Array:
        """The sum over axis 2 of [batch, seq, top_k, hidden], best choice first on every layout."""
        return reduce(self.ops.xp.add, (terms[:, :, choice] for choice in range(terms.shape[2])))

    def _own_share(self, whole: Array, batch: MicroBatch) -> Array:
        own = self.ctx.sp_share(batch)
        return self.ops.xp.ascontiguousarray(self.ops.narrow(whole[:, own.start : own.stop]))
