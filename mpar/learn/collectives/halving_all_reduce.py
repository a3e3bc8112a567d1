"""All-reduce by recursive halving, then doubling.

It moves as many bytes as a ring, in 2 log2(n) rounds. Partners split what they look after in two, and each
sums one half. If n is no power of two, the ranks beyond it first hand their buffers to a partner.
"""

from collections.abc import Iterator

import numpy as np

from mpar import Group
from mpar.arrays import Array
from mpar.learn.show import demonstrate

RANKS = 4


def halving_all_reduce(group: Group, x: Array) -> Iterator[str]:
    me, flat, core = group.rank, x.reshape(-1), 1 << (group.size.bit_length() - 1)
    is_extra, has_extra = me >= core, me + core < group.size
    if is_extra:
        group.send(flat, me - core, why="hand the buffer over")
    elif has_extra:
        flat += group.recv(np.empty_like(flat), me + core, why="take an extra rank's buffer")
    if core < group.size:
        yield f"the ranks from {core} on hand their buffers over"
    mine, halves = flat, []
    for distance in (core >> level for level in range(1, core.bit_length())):
        lower, upper = np.array_split(mine, 2)
        mine, theirs = (upper, lower) if me & distance else (lower, upper)
        halves.append((distance, mine, theirs))
        if not is_extra:
            arrived = np.empty_like(mine)
            group.exchange([(theirs, me ^ distance)], [(arrived, me ^ distance)], why="swap halves")
            mine += arrived
        yield f"swap halves with the rank {distance} away, and add"
    for distance, mine, theirs in reversed(halves):
        if not is_extra:
            group.exchange([(mine, me ^ distance)], [(theirs, me ^ distance)], why="swap totals")
        yield f"swap totals with the rank {distance} away"
    if is_extra:
        group.recv(flat, me - core, why="get the result")
    elif has_extra:
        group.send(flat, me + core, why="give the result back")
    if core < group.size:
        yield f"the ranks from {core} on get the result"


if __name__ == "__main__":
    demonstrate(halving_all_reduce, "all_reduce")
