"""Norms over [batch, seq/sp, hidden]. Every tp rank holds the whole gain, and nothing is sent.

Under sequence parallelism a rank sees only some tokens, so its gradients are partial. The declaration
says so, and the optimizer sums them over tp once a step.
"""

from typing import Any

from mpar.arrays import Array
from mpar.nn.batch import MicroBatch
from mpar.nn.layer import Context, Layer, Parameter


class RMSNorm(Layer):
    def __init__(self, ctx: Context, name: str, hidden: int, eps: float = 1e-5) -> None:
        self.ops, self.eps = ctx.ops, eps
        self.gain = ctx.replicated(f"{name}.weight", (hidden,), mean=1.0)
        self.bias: Parameter | None = None

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        bias = self.bias.data if self.bias else None
        return self.ops.norm(x, self.gain.data, bias, self.eps)

    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        dbias = self.bias.grad if self.bias else None
        return self.ops.norm_backward(saved, dy, self.gain.data, self.gain.grad, dbias)


class LayerNorm(RMSNorm):
    """RMSNorm of x less its mean, plus a bias."""

    def __init__(self, ctx: Context, name: str, hidden: int, eps: float = 1e-5) -> None:
        super().__init__(ctx, name, hidden, eps)
        self.bias = ctx.replicated(f"{name}.bias", (hidden,))
