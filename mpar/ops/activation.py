"""GELU and SwiGLU. Each overwrites its input with the slope, which is all that backward needs."""

import math

from mpar.arrays import Array
from mpar.ops.primitives import Primitives, rows_of

# The tanh form of GELU is x * sigmoid(LINEAR * x + CUBIC * x^3).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = LINEAR * 0.044715


class ActivationOps(Primitives):
    def gelu(self, x: Array, bias: Array | None) -> tuple[Array, Array]:
        """gelu(x + bias) and its slope, for x [..., ffn/tp]."""
        xp, rows = self.xp, rows_of(x)
        y = xp.empty(rows.shape, self.dtype)
        for part in self.chunks(*rows.shape):
            value = self.wide(rows[part])
            if bias is not None:
                value += self.wide(bias)
            square = value * value
            gate = square * -CUBIC
            gate -= LINEAR
            gate *= value
            gate = self._sigmoid_of_minus(gate)
            value = xp.multiply(value, gate, out=y[part] if y.dtype == value.dtype else value)
            if y.dtype != value.dtype:
                y[part] = value
            square *= 3 * CUBIC  # slope = gate + y * (1 - gate) * (LINEAR + 3 * CUBIC * x^2)
            square += LINEAR
            square *= value
            square *= 1 - gate
            xp.add(square, gate, out=rows[part])
        return y.reshape(*x.shape), rows.reshape(x.shape)

    def swiglu(self, x: Array, bias: Array | None) -> tuple[Array, Array]:
        """silu(gate) * up and its slopes, for x + bias = [gate | up] of shape [..., 2 * ffn/tp]."""
        xp, rows, width = self.xp, rows_of(x), x.shape[-1] // 2
        y = xp.empty((len(rows), width), self.dtype)
        for part in self.chunks(len(rows), width):
            value = self.wide(rows[part])
            if bias is not None:
                value += self.wide(bias)
            gate, up = value[:, :width], value[:, width:]
            sigmoid = self._sigmoid_of_minus(-gate)
            silu = gate * sigmoid
            xp.multiply(silu, up, out=y[part])
            slope = 1 - sigmoid
            slope *= silu
            slope += sigmoid
            xp.multiply(slope, up, out=rows[part, :width])
            rows[part, width:] = silu
        return y.reshape(*x.shape[:-1], width), rows.reshape(x.shape)

    def activation_backward(self, slope: Array, dy: Array) -> Array:
        """dx for either activation, in the slope's place. Under SwiGLU, gate and up both take dy."""
        if dy.size:
            halves = slope.reshape(-1, slope.shape[-1] // dy.shape[-1], dy.shape[-1])
            halves *= rows_of(dy)[:, None, :]
        return slope

    def _sigmoid_of_minus(self, x: Array) -> Array:
        x = self.exp(x)  # may be infinite, which rightly gives 0
        x += 1
        return self.xp.divide(1, x, out=x)
