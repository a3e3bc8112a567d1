"""LayerNorm and RMSNorm. They differ only in whether the mean is taken out and a bias added."""

from typing import Any

from mpar.arrays import Array
from mpar.ops.primitives import Primitives, rows_of


class NormOps(Primitives):
    def norm(self, x: Array, gain: Array, bias: Array | None, eps: float) -> tuple[Array, Any]:
        """x: [..., hidden]. With a bias this is LayerNorm; with None, RMSNorm."""
        xp, rows, width = self.xp, rows_of(x), x.shape[-1]
        y, normed = xp.empty(rows.shape, self.dtype), xp.empty(rows.shape, self.wide_dtype)
        scale = xp.empty((len(rows), 1), self.wide_dtype)
        gain = self.wide(gain)
        for part in self.chunks(*rows.shape):
            value = self.wide(rows[part])
            if bias is not None:
                value = value - self.sum(value) / width
            scale[part] = 1 / xp.sqrt(self.dot(value, value) / width + eps)
            xp.multiply(value, scale[part], out=normed[part])
            if bias is None:
                xp.multiply(normed[part], gain, out=y[part])
            else:
                xp.add(normed[part] * gain, self.wide(bias), out=y[part])
        return y.reshape(x.shape), (normed, scale)

    def norm_backward(self, saved: Any, dy: Array, gain: Array, dgain: Array, dbias: Array | None) -> Array:
        """Return dx, and add to dgain and dbias."""
        normed, scale = saved
        rows, width = rows_of(dy), dy.shape[-1]
        self.add_token_sum(dgain, rows, times=normed)
        if dbias is not None:
            self.add_token_sum(dbias, rows)
        dx, gain = self.xp.empty(rows.shape, self.dtype), self.wide(gain)
        for part in self.chunks(*rows.shape):
            grad = self.wide(rows[part]) * gain
            # The output does not move when x is scaled (or shifted), so dx has no part along those lines.
            along = normed[part] * (self.dot(grad, normed[part]) / width)
            if dbias is not None:
                along += self.sum(grad) / width
            grad -= along
            self.xp.multiply(grad, scale[part], out=dx[part])
        return dx.reshape(dy.shape)
