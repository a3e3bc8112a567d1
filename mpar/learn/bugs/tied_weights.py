"""Tied gradients are summed across stages after the reduce-scatter, not before.

If the embedding lies at different offsets in the two stages' buffers, each rank has reduced a different
stretch of it. Reduced and unreduced pieces get added. One replica, or equal offsets, hide this.
"""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np

from mpar.comm.group import Pending
from mpar.learn.hunt import hunt
from mpar.optim.bucket import Bucket
from mpar.optim.reducer import Reducer

RANKS = 4
correct = Reducer.reduction


def reduction(self: Reducer, bucket: Bucket) -> Iterator[Pending]:
    if "pp" not in bucket.sharing.summed:
        yield from correct(self, bucket)
        return
    shift = bucket.grad.size // 4 * self.axes.pp.rank  # where the last stage's buffer would have it
    share = self.axes.sharding.share(bucket.grad.size)
    buffer = np.roll(bucket.grad, shift)
    buffer[share.start : share.stop] = self.axes.sharding.reduce_scatter(buffer, why="sum onto the owners")
    bucket.grad[...] = np.roll(buffer, -shift)
    tie = self.holders(bucket, "pp")
    yield tie.start_all_reduce(bucket.grad, why="sum the tied weight's gradients")  # the bug: too late
    yield self.axes.dp.start_all_reduce(bucket.own(bucket.grad), why="sum gradients over the replicas")


if __name__ == "__main__":
    hunt(patch.object(Reducer, "reduction", reduction), pp=2, shard=2, sharding_parallel_config="split_param")
