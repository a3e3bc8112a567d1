"""All-gather round a ring: every rank ends with every rank's chunk.

ZeRO-1 hands updated weights round this way. It is the backward of a reduce-scatter.
"""

from collections.abc import Iterator

from mpar import Group
from mpar.arrays import Array
from mpar.learn.show import demonstrate

RANKS = 4


def all_gather(group: Group, x: Array) -> Iterator[str]:
    n, me = group.size, group.rank
    for turn in range(n - 1):
        newest, next_one = x[(me - turn) % n], x[(me - turn - 1) % n]
        group.exchange([(newest, (me + 1) % n)], [(next_one, (me - 1) % n)], why="pass a chunk on")
        yield "pass the newest chunk to the next rank"


if __name__ == "__main__":
    demonstrate(all_gather, "all_gather")
