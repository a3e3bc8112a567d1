"""All-to-all: chunk j of rank i becomes chunk i of rank j. It is a transpose across ranks.

Tokens reach their experts this way. In each round every rank sends to one rank and hears from another.
"""

from collections.abc import Iterator

from mpar import Group
from mpar.arrays import Array
from mpar.learn.show import demonstrate

RANKS = 4


def all_to_all(group: Group, x: Array) -> Iterator[str]:
    n, me, original = group.size, group.rank, x.copy()
    for shift in range(1, n):
        target, source = (me + shift) % n, (me - shift) % n
        group.exchange([(original[target], target)], [(x[source], source)], why="deliver a chunk")
        yield f"send to the rank {shift} further on"


if __name__ == "__main__":
    demonstrate(all_to_all, "all_to_all")
