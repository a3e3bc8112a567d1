"""All-reduce round a ring: a reduce-scatter, then an all-gather.

Each rank sends 2 (n - 1) / n of the buffer however many ranks there are, which is the least possible. The
price is 2 (n - 1) rounds, so a ring suits large buffers.
"""

from collections.abc import Iterator

import numpy as np

from mpar import Group
from mpar.arrays import Array
from mpar.learn.show import demonstrate

RANKS = 4


def ring_all_reduce(group: Group, x: Array) -> Iterator[str]:
    n, me = group.size, group.rank
    after, before, arrived = (me + 1) % n, (me - 1) % n, np.empty_like(x[0])
    for turn in range(n - 1):
        group.exchange([(x[(me - turn - 1) % n], after)], [(arrived, before)], why="pass a running sum on")
        x[(me - turn - 2) % n] += arrived
        yield "pass a chunk to the next rank, which adds it to its own"
    for turn in range(n - 1):
        group.exchange([(x[(me - turn) % n], after)], [(x[(me - turn - 1) % n], before)], why="pass a total on")
        yield "pass a finished chunk to the next rank, which keeps it"


if __name__ == "__main__":
    demonstrate(ring_all_reduce, "all_reduce")
