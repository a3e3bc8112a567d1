"""Dropout whose mask depends on (seed, name, step, row, position, column), and so on no layout."""

from mpar.arrays import Array
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.layer import Layer
from mpar.ops.random import Noise


class Dropout(Layer):
    """For [batch, seq/sp, hidden]. Backward makes the mask again, so nothing is saved."""

    def __init__(self, ctx: Context, name: str) -> None:
        self.ctx, self.name = ctx, name

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, None]:
        noise = self.noise(batch)
        if noise is None:
            return x, None
        return self.ctx.ops.dropout(x, noise), None

    def backward(self, saved: None, dy: Array, batch: MicroBatch) -> Array:
        dx, _ = self.forward(dy, batch)
        return dx

    def noise(self, batch: MicroBatch) -> Noise | None:
        """None while dropout is off."""
        if not self.ctx.dropout:
            return None
        return self.ctx.noise(self.name, batch, self.ctx.positions(batch))
