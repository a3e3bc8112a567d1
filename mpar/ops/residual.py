"""Adding a branch's output to the residual stream: bias, dropout, the sum, and perhaps the next norm.

Here those are separate passes over memory. They are ops so that a kernel can make them one, for nn/fused_block.py.
"""

from typing import Any, NamedTuple

from mpar.arrays import Array
from mpar.ops.norm import NormOps
from mpar.ops.random import Noise


class Term(NamedTuple):
    """dropout(values + bias), not yet worked out."""

    values: Array  # [..., hidden]
    bias: Array | None = None
    noise: Noise | None = None


class ResidualOps(NormOps):
    def value_of(self, term: Term) -> Array:
        y = term.values
        if term.bias is not None:
            y = y + term.bias
        if term.noise:
            y = self.dropout(y, term.noise)
        return y

    def add_term(self, x: Array, term: Term) -> Array:
        return x + self.value_of(term)

    def add_and_norm(
        self, x: Array, term: Term, gain: Array, bias: Array | None, eps: float
    ) -> tuple[Array, Array, Any]:
        """The new stream, its norm, and what the norm's backward needs."""
        x = self.add_term(x, term)
        return x, *self.norm(x, gain, bias, eps)

    def norm_backward_and_add(
        self, saved: Any, dy: Array, dstream: Array, gain: Array, dgain: Array, dbias: Array | None
    ) -> Array:
        """The stream went both into the norm and past it, so its gradient has a term from each."""
        return dstream + self.norm_backward(saved, dy, gain, dgain, dbias)
