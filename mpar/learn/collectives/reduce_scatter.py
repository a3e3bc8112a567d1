"""Reduce-scatter round a ring: rank r ends with the total of chunk r.

ZeRO-1 sums gradients this way, since a rank needs only those it will apply. The other chunks end as scratch.
"""

from collections.abc import Iterator

import numpy as np

from mpar import Group
from mpar.arrays import Array
from mpar.learn.show import demonstrate

RANKS = 4


def reduce_scatter(group: Group, x: Array) -> Iterator[str]:
    n, me, arrived = group.size, group.rank, np.empty_like(x[0])
    for turn in range(1, n):
        group.exchange([(x[(me - turn) % n], (me + 1) % n)], [(arrived, (me - 1) % n)], why="pass a running sum on")
        x[(me - turn - 1) % n] += arrived
        yield "pass a chunk to the next rank, which adds it to its own"


if __name__ == "__main__":
    demonstrate(reduce_scatter, "reduce_scatter")
