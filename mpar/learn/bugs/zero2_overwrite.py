"""ZeRO-2 stores each micro-batch's reduced gradient over the one before.

ZeRO-1 reduce-scatters once a step, so it may write straight into the owner's stretch. ZeRO-2 does so for every
micro-batch, and must add. Otherwise the model learns from the last micro-batch alone, while the loss is that of
them all. One micro-batch hides this.
"""

from unittest.mock import patch

from mpar.comm.group import Pending
from mpar.learn.hunt import hunt
from mpar.nn import Layer
from mpar.optim.bucket import Bucket
from mpar.optim.stages import Zero2

RANKS = 2


def keep_own_sums(self: Zero2, unit: Layer, scatters: dict[Bucket, Pending], is_final: bool) -> None:
    for bucket, pending in scatters.items():
        pending.wait()
        bucket.own_grad[...] = bucket.own(bucket.grad)  # the bug: this should be +=
        bucket.set_grad(None)
    if is_final:
        self.reducer.finished(unit)


if __name__ == "__main__":
    hunt(patch.object(Zero2, "_keep_own_sums", keep_own_sums), shard=2, zero=2, gradient_accumulation_steps=2)
