"""The gradient norm counts a tied weight on both of its stages.

The first stage and the last each hold the embedding, with the same summed gradient. Adding up the stages' squares
counts it twice, so clipping is too strong. An untied head hides this. Paddle 3.3.1 does it in a pipeline: its
clip skips a copy that is marked as the second, but nothing sets the mark.
"""

from unittest.mock import patch

import numpy as np

from mpar.learn.hunt import hunt
from mpar.optim.zero import ZeroAdamW

RANKS = 2


def grad_norm(self: ZeroAdamW) -> float:
    squares = sum(np.square(bucket.grad).sum() for bucket in self.buckets)
    return float(np.sqrt(self.axes.pp.all_reduce(np.array([squares]), why="sum the squared norm")[0]))


if __name__ == "__main__":
    hunt(patch.object(ZeroAdamW, "grad_norm", grad_norm), max_grad_norm=0.1, pp=2)
