"""AdamW on flat arrays, by PyTorch's formula."""

from typing import NamedTuple

from mpar.arrays import Array
from mpar.ops.primitives import Primitives


class AdamStep(NamedTuple):
    """The numbers of one update, worked out on the host."""

    grad_factor: float  # clipping, and the undoing of any loss scale
    keep: float  # 1 - lr * weight_decay
    beta1: float
    beta2: float
    step_size: float  # lr / (1 - beta1^t)
    root_correction: float  # sqrt(1 - beta2^t)
    eps: float


class AdamWOps(Primitives):
    def adamw(self, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, step: AdamStep) -> None:
        """Update the wide `weights` and both moments in place."""
        for part in self.chunks(weights.size, 1, nbytes=2**16):
            w, m, v = weights[part], exp_avg[part], exp_avg_sq[part]
            g = self.wide(grad[part]) * step.grad_factor
            scratch = g * (1 - step.beta1)
            m *= step.beta1
            m += scratch
            g *= g
            g *= 1 - step.beta2
            v *= step.beta2
            v += g
            self.xp.sqrt(v, out=g)
            g += step.eps * step.root_correction
            self.xp.divide(m, g, out=g)
            g *= step.step_size * step.root_correction
            if step.keep != 1:
                w *= step.keep
            w -= g
