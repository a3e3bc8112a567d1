"""Tied gradients are summed across stages after the reduce-scatter, not before.

If the embedding lies at different offsets in the two stages' buffers, each rank has reduced a different
stretch of it. Reduced and unreduced pieces get added. One replica, or equal offsets, hide this.
"""

from unittest.mock import patch

import numpy as np

from mpar.learn.hunt import hunt
from mpar.optim.bucket import Bucket
from mpar.optim.reducer import Reducer

RANKS = 4
correct = Reducer.sum


def sum_along(self: Reducer, bucket: Bucket, axis: str) -> None:
    if axis == "pp":
        return None
    if axis != "sharding" or "pp" not in bucket.copies.summed:
        return correct(self, bucket, axis)
    shift = bucket.grad.size // 4 * self.axes.pp.rank  # where the last stage's buffer would have it
    share = self.axes.sharding.share(bucket.grad.size)
    buffer = np.roll(bucket.grad, shift)
    buffer[share.start : share.stop] = self.axes.sharding.reduce_scatter(buffer, why="sum onto the owners")
    bucket.grad[...] = np.roll(buffer, -shift)
    return correct(self, bucket, "pp")  # too late


if __name__ == "__main__":
    hunt(patch.object(Reducer, "sum", sum_along), pp=2, shard=2, sharding_parallel_config="split_param")
