"""Dropout whose mask depends on (seed, name, step, row, position, column), and so on no layout."""

from mpar.arrays import Array
from mpar.nn.batch import MicroBatch
from mpar.nn.layer import Context, Layer


class Dropout(Layer):
    """For [batch, seq/sp, hidden]. Backward makes the mask again, so nothing is saved."""

    def __init__(self, ctx: Context, name: str) -> None:
        self.ctx, self.name = ctx, name

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, None]:
        ops = self.ctx.ops
        noise = self.ctx.noise(self.name, batch, self.ctx.positions(batch))
        if noise is None:
            return x, None
        return ops.narrow(ops.wide(x) * noise.mask(x.shape[-1], ops.wide_dtype)), None

    def backward(self, saved: None, dy: Array, batch: MicroBatch) -> Array:
        return self.forward(dy, batch)[0]
