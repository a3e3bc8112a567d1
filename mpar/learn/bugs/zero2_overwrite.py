"""ZeRO-2 stores each micro-batch's reduced gradient over the one before.

ZeRO-1 reduce-scatters once a step, so it may write straight into the owner's stretch. ZeRO-2 does so for every
micro-batch, and must add. Otherwise the model learns from the last micro-batch alone, while the loss is that of
them all. One micro-batch hides this.
"""

from unittest.mock import patch

from mpar.learn.hunt import hunt
from mpar.optim.zero2 import Zero2Bucket

RANKS = 2


def keep_own_sum(self: Zero2Bucket) -> None:
    self.own_grad[...] = self.own(self.grad)
    self.set_grad(None)


if __name__ == "__main__":
    hunt(patch.object(Zero2Bucket, "keep_own_sum", keep_own_sum), shard=2, zero=2, gradient_accumulation_steps=2)
