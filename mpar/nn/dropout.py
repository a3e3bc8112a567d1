"""Dropout whose mask depends on (seed, name, step, row, position, column), and so on no layout."""

from mpar.arrays import Array
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.layer import Layer
from mpar.ops.random import Noise
from mpar.ops.residual import Term


class Dropout(Layer):
    """For [batch, seq/sp, hidden]. Backward makes the mask again, so nothing is saved."""

    def __init__(self, ctx: Context, name: str) -> None:
        self.ctx, self.name = ctx, name

    def noise(self, batch: MicroBatch) -> Noise | None:
        return self.ctx.noise(self.name, batch, self.ctx.positions(batch))

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, None]:
        return self.ctx.ops.value_of(Term(x, noise=self.noise(batch))), None

    def backward(self, saved: None, dy: Array, batch: MicroBatch) -> Array:
        return self.forward(dy, batch)[0]
