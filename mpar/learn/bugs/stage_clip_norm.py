"""A pipeline clips its gradients by the norm of one stage.

Every gradient is right and the norm is too low, so clipping is too weak. One stage hides this, and so does a
limit that is never reached. DeepSpeed 0.20.3 uses stage 0's norm in a float32 pipeline without ZeRO: a rule
meant to count a tensor on only one tp rank takes the stages for tp ranks.
"""

from unittest.mock import patch

import numpy as np

from mpar.learn.hunt import hunt
from mpar.optim.zero import ZeroAdamW

RANKS = 2


def grad_norm(self: ZeroAdamW) -> float:
    squares = np.zeros(1)
    if self.axes.pp.rank == 0:
        squares += sum(np.square(bucket.grad).sum() for bucket in self.buckets)
    return float(np.sqrt(self.axes.pp.all_reduce(squares, why="sum the squared norm")[0]))


if __name__ == "__main__":
    hunt(patch.object(ZeroAdamW, "grad_norm", grad_norm), max_grad_norm=0.1, pp=2)
