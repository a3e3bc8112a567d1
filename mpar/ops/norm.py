"""LayerNorm and RMSNorm. They differ only in whether the mean is taken out and a bias added."""

from typing import Any

from mpar.arrays import Array
from mpar.ops.primitives import Primitives


class NormOps(Primitives):
    def norm(self, x: Array, gain: Array, bias: Array | None, eps: float) -> tuple[Array, Any]:
        """x: [..., hidden]. With a bias this is LayerNorm; with None, RMSNorm."""
        width = x.shape[-1]

        def formula(x: Array) -> tuple[Array, Array, Array]:
            x = self.wide(x)
            if bias is not None:
                x = x - self.sum(x) / width
            variance = self.dot(x, x) / width
            scale = 1 / self.xp.sqrt(variance + eps)
            normed = x * scale
            y = normed * self.wide(gain)
            if bias is not None:
                y += self.wide(bias)
            return self.narrow(y), normed, scale

        y, normed, scale = self.by_rows(formula, x)
        return y, (normed, scale)

    def norm_backward(
        self, saved: Any, dy: Array, gain: Array, dgain: Array, dbias: Array | None, per_token: int = 1
    ) -> Array:
        """Return dx, and add to dgain and dbias. See `add_token_sum` for `per_token`."""
        normed, scale = saved
        width = dy.shape[-1]
        self.add_token_sum(dgain, dy, times=normed, per_token=per_token)
        if dbias is not None:
            self.add_token_sum(dbias, dy, per_token=per_token)

        def formula(dy: Array, normed: Array, scale: Array) -> tuple[Array]:
            dnormed = self.wide(dy) * self.wide(gain)
            # The output does not move when x is scaled (or shifted), so dx has no component along those lines.
            along = normed * (self.dot(dnormed, normed) / width)
            if dbias is not None:
                along += self.sum(dnormed) / width
            return (self.narrow((dnormed - along) * scale),)

        (dx,) = self.by_rows(formula, dy, normed, scale)
        return dx
