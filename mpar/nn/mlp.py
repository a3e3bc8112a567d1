"""The feed-forward layer. The activation is elementwise, so it works on each rank's columns as they are."""

from typing import Any

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.layer import Layer
from mpar.nn.linear import ColumnParallelLinear


class MLP(Layer):
    """[batch, seq/sp, hidden] -> the same. GELU; or, if `gated`, SwiGLU, with gate and up fused in `up`.

    GELU is the tanh form, unless `erf`.
    """

    def __init__(self, ctx: Context, up: Layer, down: Layer, gated: bool = False, erf: bool = False) -> None:
        self.ops, self.up, self.down = ctx.ops, up, down
        if gated and erf:
            raise UsageError("a gated MLP uses SwiGLU, so it cannot have GELU's erf form")
        if gated:
            self.activation = ctx.ops.swiglu
        elif erf:
            self.activation = ctx.ops.erf_gelu
        else:
            self.activation = ctx.ops.gelu

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        if type(self.up) is ColumnParallelLinear and self.up.bias:  # the activation adds its bias, in the same pass
            inner, for_up = self.up.forward(x, batch, add_bias=False)
            bias = self.up.bias.data
        else:
            inner, for_up = self.up.forward(x, batch)
            bias = None
        inner, derivative = self.activation(inner, bias)  # [batch, seq, ffn/tp]
        y, for_down = self.down.forward(inner, batch)
        return y, (for_up, derivative, for_down)

    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        for_up, derivative, for_down = saved
        dinner = self.down.backward(for_down, dy, batch)
        dinner = self.ops.activation_backward(derivative, dinner)
        return self.up.backward(for_up, dinner, batch)
