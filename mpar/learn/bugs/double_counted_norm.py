"""The gradient norm counts replicated tensors once for each tp rank.

Every gradient is right and the norm is too high, so clipping is too strong. Adam hides this, since it
divides a common factor out again.
"""

from unittest.mock import patch

import numpy as np

from mpar.learn.hunt import hunt
from mpar.optim.zero import ZeroAdamW

RANKS = 2


def grad_norm(self: ZeroAdamW) -> float:
    squares = sum(np.square(bucket.grad).sum() for bucket in self.buckets)
    return float(np.sqrt(self.axes.tp.all_reduce(np.array([squares]), why="sum the squared norm")[0]))


if __name__ == "__main__":
    hunt(patch.object(ZeroAdamW, "grad_norm", grad_norm), max_grad_norm=0.1, tp=2)
