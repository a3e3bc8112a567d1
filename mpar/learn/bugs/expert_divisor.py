"""Expert gradients are averaged over the wrong group.

A stack that takes means must divide them by all the data replicas, like every other gradient. Dividing by
the expert's own replicas leaves them too large by the expert degree. Adam hides this.
"""

from unittest.mock import patch

from mpar.learn.hunt import EXPERTS, hunt
from mpar.optim.zero import ZeroAdamW

RANKS = 2
correct = ZeroAdamW.reduce


def reduce(self: ZeroAdamW) -> None:
    correct(self)
    for bucket in self.buckets:
        if bucket.copies.spread:
            bucket.grad *= self.axes.dp.size


if __name__ == "__main__":
    hunt(patch.object(ZeroAdamW, "reduce", reduce), model=EXPERTS, use_moe=True)
