"""Moving blocks of named tensors between ranks, through the host and in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpar.arrays import Array, DType, assign, cast, dtype_named, to_host
from mpar.comm.group import Group
from mpar.comm.values import all_gather_json, all_to_all_json, together
from mpar.errors import UsageError
from mpar.layout.blocks import Box, Move, Shard, TensorInfo, plan_moves, tiling_fault


class Source(NamedTuple):
    """A block that exists somewhere."""

    name: str
    box: Box
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.box.size * self.dtype.itemsize


def match(sources: Sequence[Source], wanted: Sequence[tuple[str, Box]]) -> list[Move]:
    """`plan_moves`, tensor by tensor."""
    by_name: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, (name, _) in enumerate(wanted):
        by_name[name][1].append(index)
    for index, source in enumerate(sources):
        if source.name in by_name:
            by_name[source.name][0].append(index)
    return [
        Move(have[move.source], want[move.target], move.box)
        for have, want in by_name.values()
        for move in plan_moves([sources[i].box for i in have], [wanted[i][1] for i in want])
    ]


def deliver(
    group: Group,
    sources: Sequence[Source],
    servers: dict[int, int],
    fetch: Callable[[int, Array], Array],
    wanted: Sequence[Shard],
    moves: Sequence[Move],
) -> None:
    """Carry out this rank's `moves`. Rank servers[i] fetches source i, once, and sends its pieces on.

    `fetch(i, out)` returns the block, in `out` if that is not None. All ranks pass the same `sources`
    and `servers`. The blocks go in rounds no larger than the largest one, which bounds the memory.
    """
    host, why = group.host, "deliver blocks to the ranks that need them"
    incoming, asked = defaultdict(list), defaultdict(list)
    orders: list[list[tuple[int, Box]]] = [[] for _ in range(host.size)]
    for move in moves:
        incoming[move.source].append(move)
        if servers[move.source] != host.rank:
            orders[servers[move.source]].append((move.source, move.box))
    for peer, order in enumerate(all_to_all_json(host, orders, why="order the pieces of blocks")):
        for index, (offset, shape) in order:
            asked[index].append((Box(tuple(offset), tuple(shape)), peer))

    def place(move: Move) -> Array:
        return wanted[move.target].data[move.box.within(wanted[move.target].box)]

    def takes_directly(target: Array, dtype: DType) -> bool:
        return isinstance(target, np.ndarray) and target.flags.c_contiguous and target.dtype == dtype

    failure = None
    for indices in _rounds(sources, servers):
        sends, recvs, copies = [], [], []
        for index in indices:
            source, places = sources[index], [place(move) for move in incoming[index]]
            if servers[index] == host.rank:
                fits = (p for p in places if p.shape == source.box.shape and takes_directly(p, source.dtype))
                out = next(fits, None)
                try:
                    block = fetch(index, out)
                except (UsageError, OSError) as error:  # the others are waiting: go on, and fail together below
                    failure, block = failure or error, np.empty(source.box.shape, source.dtype)
                pieces = {
                    box: np.asarray(block[box.within(source.box)], order="C") for box in {b for b, _ in asked[index]}
                }
                sends += [(pieces[box], peer) for box, peer in asked[index]]
                own = zip(places, incoming[index], strict=True)
                copies += [(source.name, p, block[move.box.within(source.box)]) for p, move in own if p is not out]
                del block, pieces
                continue
            for target in places:
                landing = target if takes_directly(target, source.dtype) else np.empty(target.shape, source.dtype)
                recvs.append((landing, servers[index]))
                if landing is not target:
                    copies.append((source.name, target, landing))
        host.exchange(sends, recvs, why=why)
        while copies:
            try:
                _store(*copies.pop())
            except UsageError as error:
                failure = failure or error
    with together(host, "agree that every block arrived"):
        if failure:
            raise failure


def _store(name: str, target: Array, values: Array) -> None:
    assign(target, cast(values, target.dtype, name))


def _rounds(sources: Sequence[Source], servers: dict[int, int]) -> Iterator[list[int]]:
    budget = max((sources[index].nbytes for index in servers), default=0)
    members: list[int] = []
    total = 0
    for index in sorted(servers):
        if total + sources[index].nbytes > budget:
            yield members
            members, total = [], 0
        members.append(index)
        total += sources[index].nbytes
    yield members


class Collection:
    """Whole tensors from the shards that a group's ranks hold. Of identical boxes, the lowest rank's is used."""

    def __init__(self, group: Group, shards: Sequence[Shard]) -> None:
        self.group, self.shards = group.host, shards
        self.tensors: dict[str, TensorInfo] = {}
        self._holders: dict[str, dict[Box, tuple[int, int]]] = defaultdict(dict)
        mine = [(shard.name, shard.shape, shard.data.dtype.name, *shard.box) for shard in shards]
        for rank, entries in enumerate(all_gather_json(group, mine, why="list the shards")):
            for index, (name, shape, dtype, offset, extent) in enumerate(entries):
                info = TensorInfo(tuple(shape), dtype_named(dtype))
                if self.tensors.setdefault(name, info) != info:
                    raise UsageError(
                        f"the ranks disagree on the shape or type of {name}", everywhere=group.name == "world"
                    )
                if all(extent):
                    self._holders[name].setdefault(Box(tuple(offset), tuple(extent)), (rank, index))
        for name, info in self.tensors.items():
            if fault := tiling_fault(info.shape, list(self._holders[name])):
                raise UsageError(f"{name}: {fault}", everywhere=group.name == "world")

    def boxes_held_by(self, rank: int) -> list[int]:
        """The indices, among that rank's shards, of those that count."""
        return sorted(index for boxes in self._holders.values() for holder, index in boxes.values() if holder == rank)

    def whole(self, name: str, root: int | None = 0) -> Array:
        """All ranks call this. The root gets the tensor and the others None; with no root, all get it."""
        group, (shape, dtype), why = self.group, self.tensors[name], "assemble a whole tensor"
        result = np.empty(shape, dtype) if root in (None, group.rank) else None
        for box, (holder, index) in self._holders[name].items():
            own = to_host(self.shards[index].data) if holder == group.rank else None
            if result is None:
                if own is not None and root is not None:
                    group.send(own, root, why=why)
                continue
            target = result[box.slices]
            if own is not None:
                target[...] = own
            if root is None:
                group.broadcast(target, holder, why=why)
            elif own is None:
                group.recv(target, holder, why=why)
        return result
