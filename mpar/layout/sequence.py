"""Which positions of a sequence each context-parallel rank holds. 12 positions on 3 ranks:

    in order   0 0 0 0 1 1 1 1 2 2 2 2
    zigzag     0 0 1 1 2 2 2 2 1 1 0 0

Under a causal mask a late query has more keys than an early one. Zigzag gives each rank one early and one late
run, and so the same work. The runs differ in length by at most one, and are empty only in a very short sequence.
"""

from collections.abc import Sequence

import numpy as np

from mpar.arrays import Array

Runs = tuple[range, ...]


def sequence_runs(length: int, ranks: int, rank: int, *, zigzag: bool) -> Runs:
    """The rank's positions, as runs in rising order."""
    count = 2 * ranks if zigzag else ranks
    numbers = (rank, count - 1 - rank) if zigzag else (rank,)
    return tuple(range(number * length // count, (number + 1) * length // count) for number in numbers)


def positions_in(runs: Sequence[range]) -> Array:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])


def part_of(runs: Runs, part: range) -> Runs:
    """Items `part` of the runs laid end to end. There is one run for each that was given, though it may be empty."""
    found, skipped = [], 0
    for run in runs:
        found.append(run[max(part.start - skipped, 0) : max(part.stop - skipped, 0)])
        skipped += len(run)
    return tuple(found)


def places_of(runs: Runs) -> list[slice]:
    """Where each run lies in an array that has them end to end."""
    places, start = [], 0
    for run in runs:
        places.append(slice(start, start + len(run)))
        start += len(run)
    return places
