"""Every collective, written from send and receive. Copy this, and keep only the ones that you want to write yourself.

    mpirun -n 4 python -m mpar.train --exact --data synthetic --seq_len 16 --max_steps 2 \\
        --collectives examples/ring_collectives.py

If they are right, the digest is the one that mpar prints without the flag. `--trace` shows their messages.

Each function works in place on a flat array x, which may be empty. `op` is "sum", "max" or "min", and `why` is the
caller's reason. A send waits for its receive, so ranks that all send at once must use `exchange`.
"""

import numpy as np

from mpar import Group
from mpar.arrays import Array, module_of


def combine(total: Array, term: Array, op: str) -> None:
    xp = module_of(total)  # NumPy or CuPy
    function = {"sum": "add", "max": "maximum", "min": "minimum"}[op]
    getattr(xp, function)(total, term, out=total)


def neighbours(group: Group) -> tuple[int, int]:
    return (group.rank - 1) % group.size, (group.rank + 1) % group.size


def chunk(group: Group, x: Array, index: int) -> Array:
    """A view of one of the group's shares of x. The index wraps round."""
    index %= group.size
    return x[len(x) * index // group.size : len(x) * (index + 1) // group.size]


def reduce_scatter(group: Group, x: Array, op: str, why: str) -> None:
    """Each chunk goes round the ring and picks up every rank's term. It ends at the rank of its own number."""
    before, after = neighbours(group)
    for turn in range(1, group.size):
        leaving = chunk(group, x, group.rank - turn)
        mine = chunk(group, x, group.rank - turn - 1)
        arriving = module_of(x).empty(mine.shape, mine.dtype)
        group.exchange([(leaving, after)], [(arriving, before)], why=why)
        combine(mine, arriving, op)


def all_gather(group: Group, x: Array, why: str) -> None:
    """Each rank's own chunk goes round the ring."""
    before, after = neighbours(group)
    for turn in range(group.size - 1):
        leaving = chunk(group, x, group.rank - turn)
        arriving = chunk(group, x, group.rank - turn - 1)
        group.exchange([(leaving, after)], [(arriving, before)], why=why)


def all_reduce(group: Group, x: Array, op: str, why: str) -> None:
    reduce_scatter(group, x, op, why)
    all_gather(group, x, why)


def broadcast(group: Group, x: Array, root: int, why: str) -> None:
    """A chain that starts at the root."""
    before, after = neighbours(group)
    if group.rank != root:
        group.recv(x, before, why=why)
    if after != root:
        group.send(x, after, why=why)


def reduce(group: Group, x: Array, root: int, op: str, why: str) -> None:
    """A chain that ends at the root."""
    before, after = neighbours(group)
    if before != root:
        arriving = group.recv(module_of(x).empty(x.shape, x.dtype), before, why=why)
        combine(x, arriving, op)
    if group.rank != root:
        group.send(x, after, why=why)


def all_to_all(group: Group, outgoing: list[Array], incoming: list[Array], why: str) -> None:
    """Each list has an array for every rank. In turn 0, a rank sends to itself."""
    for turn in range(group.size):
        target = (group.rank + turn) % group.size
        source = (group.rank - turn) % group.size
        group.exchange([(outgoing[target], target)], [(incoming[source], source)], why=why)


def barrier(group: Group, why: str) -> None:
    """After n - 1 turns, each rank has heard from all the others, if only at second hand."""
    before, after = neighbours(group)
    for _ in range(group.size - 1):
        group.exchange([(np.zeros(1), after)], [(np.zeros(1), before)], why=why)
