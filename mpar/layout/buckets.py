"""ZeRO-1 as a layout: parameters packed into flat buffers, and the stretch of each that a rank updates.

    V1   a buffer has one owner      [ a a a . | b b . . ]   [ c c c c | d . . . ]
                                       rank 0                  rank 1
    V2   a buffer is cut evenly      [ a a a . | b b . . | c c c c | d . . . ]
                                       rank 0            | rank 1

The members of a bucket are alike in every way that matters after backward (see `Kind`), so the
reduction, the norm, AdamW and the replica sync each treat a bucket as one array.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from mpar.layout.blocks import shard_range
from mpar.layout.params import Block, ParamSpec

ALIGNMENT = 256  # bytes


def assign_owners(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """V1: largest first, each to the least-loaded rank. `loads` has one entry a rank and is updated."""
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        owners[index] = owner = loads.index(min(loads))
        loads[owner] += sizes[index]
    return owners


def group_by_size(nbytes: Sequence[int], keys: Sequence[Hashable], limit: int) -> list[list[int]]:
    """Runs of items with the same key. A run closes once it has reached `limit` bytes."""
    groups: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for index, (size, key) in enumerate(zip(nbytes, keys, strict=True)):
        members, total = filling.pop(key, ([], 0))
        if not members:
            groups.append(members)
        members.append(index)
        if total + size < limit:
            filling[key] = (members, total + size)
    return groups


def padded_offsets(sizes: Sequence[int], itemsize: int, parts: int) -> list[int]:
    """Where each parameter starts in a buffer that is cut into `parts`, and last the buffer's size."""
    unit = ALIGNMENT // itemsize * parts
    return list(accumulate((-(-size // unit) * unit for size in sizes), initial=0))


class Kind(NamedTuple):
    replicated: bool  # the same on each of several tp ranks
    partial_over_tp: bool
    tied: bool  # the first and the last stage both hold it
    expert: bool  # different on each dp rank
    decays: bool


@dataclass(frozen=True)
class BucketLayout:
    kind: Kind
    specs: tuple[ParamSpec, ...]
    offsets: tuple[int, ...]  # one more than `specs`
    owner: int | None  # None under V2
    sharding: int

    @property
    def size(self) -> int:
        return self.offsets[-1]

    def owned(self, rank: int) -> range:
        """The elements that this sharding rank updates and keeps optimizer state for."""
        if self.owner is None:
            return shard_range(self.size, self.sharding, rank)
        return range(self.size if rank == self.owner else 0)

    def blocks(self, tp: int, tp_rank: int, stretch: range) -> list[Block]:
        """The blocks in a stretch of the buffer, counted from its start. Padding belongs to none."""
        blocks = []
        for spec, first, end in zip(self.specs, self.offsets, self.offsets[1:], strict=False):
            low, high = max(first, stretch.start), min(end, stretch.stop)
            if low < high:
                for block in spec.blocks(tp, tp_rank, range(low - first, high - first)):
                    blocks.append(block._replace(start=block.start + low - stretch.start))
        return blocks

    def is_first_copy(self, at: dict[str, int]) -> bool:
        """Of all ranks that hold the same values, is this the one that counts and saves them?"""
        kind = self.kind
        return not ((kind.replicated and at["tp"]) or (kind.tied and at["pp"]) or (at["dp"] and not kind.expert))


def plan_buckets(
    specs: Sequence[ParamSpec],
    *,
    tp: int,
    sharding: int,
    split_param: bool,
    itemsize: int,
    limit: int,
    tied: Collection[str] = (),
    spread_experts: bool = False,
) -> list[BucketLayout]:
    """The buckets of one rank's parameters."""
    # Room is made for tp rank 0's share, the largest, so that all tp ranks get the same owners and offsets.
    sizes = [math.prod(spec.local_shape(tp, 0)) for spec in specs]
    kinds = [
        Kind(
            replicated=tp > 1 and spec.axis is None,
            partial_over_tp=tp > 1 and spec.partial_over_tp,
            tied=spec.name in tied,
            expert=spread_experts and spec.expert is not None,
            decays=spec.decays,
        )
        for spec in specs
    ]
    owners: dict[int, int] = {}
    if not split_param:
        loads = [0] * sharding
        for expert in (False, True):  # experts last: dp ranks must agree on the owners of what they share
            chosen = [index for index, kind in enumerate(kinds) if kind.expert == expert]
            owners.update(zip(chosen, assign_owners([sizes[i] for i in chosen], loads), strict=True))
    keys = [(kind, owners.get(index)) for index, kind in enumerate(kinds)]
    buckets = []
    for members in group_by_size([size * itemsize for size in sizes], keys, limit):
        kind, owner = keys[members[0]]
        offsets = padded_offsets([sizes[i] for i in members], itemsize, sharding if split_param else 1)
        buckets.append(BucketLayout(kind, tuple(specs[i] for i in members), tuple(offsets), owner, sharding))
    return buckets
