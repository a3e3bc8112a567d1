"""Broadcast down a binomial tree.

Every rank that has the buffer passes it to one that has not, so it takes log2(n) rounds.
"""

from collections.abc import Iterator

from mpar import Group
from mpar.arrays import Array
from mpar.learn.show import demonstrate

RANKS = 4


def tree_broadcast(group: Group, x: Array) -> Iterator[str]:
    have = 1
    while have < group.size:
        if group.rank < have and group.rank + have < group.size:
            group.send(x, group.rank + have, why="pass the buffer down")
        elif have <= group.rank < 2 * have:
            group.recv(x, group.rank - have, why="get the buffer")
        yield f"ranks below {have} send to the rank {have} further on"
        have *= 2


if __name__ == "__main__":
    demonstrate(tree_broadcast, "broadcast")
