"""A group of ranks and its collectives. Every message in mpar goes through here, with a reason.

Group owns the sharp edges, so that neither layers nor transports have to: strided arrays, uneven and
empty shares, counts too large for one call, and groups of one. Each call is a start and then a wait
with a deadline. The `start_` forms leave the wait to the caller, who can compute in between.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpar.arrays import Array, module_of, to_host
from mpar.comm.monitor import Monitor, Pending
from mpar.comm.record import Call, Transfer
from mpar.comm.transport import Messages, Request, Transport
from mpar.layout.blocks import replaced, shard_range


class Group:
    """`ranks` are world ranks. `rank`, roots and peers are positions in that list."""

    def __init__(
        self,
        name: str = "alone",
        ranks: Sequence[int] = (0,),
        rank: int = 0,
        monitor: Monitor | None = None,
        transport: Transport | None = None,
        host: "Group | None" = None,
    ) -> None:
        self.name, self.ranks, self.rank, self.size = name, tuple(ranks), rank, len(ranks)
        self.monitor = monitor or Monitor()
        self._transport = transport  # a group of one has none
        self.host = host or self  # the same ranks, for NumPy arrays

    @property
    def transport(self) -> Transport:
        assert self._transport is not None
        return self._transport

    def share(self, length: int) -> range:
        """This rank's part of `length` items."""
        return shard_range(length, self.size, self.rank)

    # Collectives that work in place.

    def all_reduce(self, x: Array, *, why: str, op: str = "sum") -> Array:
        """Replace x, on every rank, by the sum (or "max", or "min") over the ranks."""
        return self.start_all_reduce(x, why=why, op=op).wait()

    def start_all_reduce(self, x: Array, *, why: str, op: str = "sum") -> Pending:
        def launch(flat: Array) -> list[Request]:
            return [self.transport.all_reduce(piece, op) for piece in self._pieces(flat)]

        return self._in_place(_named("all_reduce", op), why, x, launch, x.nbytes)

    def reduce(self, x: Array, root: int, *, why: str, op: str = "sum") -> Array:
        """Replace x on the root by the sum over the ranks."""
        return self.start_reduce(x, root, why=why, op=op).wait()

    def start_reduce(self, x: Array, root: int, *, why: str, op: str = "sum") -> Pending:
        def launch(flat: Array) -> list[Request]:
            return [self.transport.reduce(piece, root, op) for piece in self._pieces(flat)]

        return self._in_place(_named("reduce", op), why, x, launch, x.nbytes, root)

    def broadcast(self, x: Array, root: int, *, why: str) -> Array:
        """Replace x by the root's."""
        return self.start_broadcast(x, root, why=why).wait()

    def start_broadcast(self, x: Array, root: int, *, why: str) -> Pending:
        def launch(flat: Array) -> list[Request]:
            return [self.transport.broadcast(piece, root) for piece in self._pieces(flat)]

        return self._in_place("broadcast", why, x, launch, x.nbytes * (self.rank == root), root)

    def start_reduce_scatter(self, x: Array, *, why: str, op: str = "sum") -> Pending:
        """Leave the sum of each rank's equal share of x in that share. The rest of x is scratch."""

        def launch(flat: Array) -> list[Request]:
            if 0 < flat.size <= self.transport.max_count:
                return [self.transport.reduce_scatter(flat, op)]
            return [self.transport.reduce(piece, root, op) for piece, root in self._pieces_by_share(flat)]

        return self._in_place(_named("reduce_scatter", op), why, self._even(x), launch, x.nbytes)

    def start_all_gather(self, x: Array, *, why: str) -> Pending:
        """Fill x from each rank's own equal share of it."""

        def launch(flat: Array) -> list[Request]:
            if 0 < flat.size <= self.transport.max_count:
                return [self.transport.all_gather(flat)]
            return [self.transport.broadcast(piece, root) for piece, root in self._pieces_by_share(flat)]

        return self._in_place("all_gather", why, self._even(x), launch, x.nbytes // self.size)

    # Collectives along an axis of any length. Short shares are padded for the trip.

    def reduce_scatter(self, x: Array, *, why: str, axis: int = 0, op: str = "sum") -> Array:
        """This rank's share, along `axis`, of the sum over the ranks."""
        if self.size == 1:
            return x
        shares, places = self._stacked(x, axis, x.shape[axis])
        for share, (in_whole, in_share) in zip(shares, places, strict=True):
            share[in_share] = x[in_whole]
        self.start_reduce_scatter(shares, why=why, op=op).wait()
        return shares[self.rank][places[self.rank][1]].copy()

    def all_gather(self, x: Array, *, why: str, axis: int = 0, length: int | None = None) -> Array:
        """The ranks' shares joined along `axis`. Give the whole `length` if the shares are uneven."""
        length = x.shape[axis] * self.size if length is None else length
        if x.shape[axis] != len(self.share(length)):
            raise ValueError(f"rank {self.rank}'s share of {length} is {len(self.share(length))}, not {x.shape[axis]}")
        if self.size == 1:
            return x
        shares, places = self._stacked(x, axis, length)
        shares[self.rank][places[self.rank][1]] = x
        self.start_all_gather(shares, why=why).wait()
        trimmed = [share[in_share] for share, (_, in_share) in zip(shares, places, strict=True)]
        return module_of(x).concatenate(trimmed, axis=axis)

    # Point to point.

    def exchange(self, sends: Messages = (), recvs: Messages = (), *, why: str) -> None:
        """Send and receive (array, peer) pairs as one step. Each peer must make the mirrored call."""
        self.start_exchange(sends, recvs, why=why).wait()

    def start_exchange(self, sends: Messages, recvs: Messages, *, why: str, op: str = "exchange") -> Pending:
        own = [[x for x, peer in messages if peer == self.rank] for messages in (sends, recvs)]
        for source, target in zip(*own, strict=True):
            target[...] = source
        sends, recvs = ([(x, p) for x, p in side if self._member(p) != self.rank and x.size] for side in (sends, recvs))
        if not sends and not recvs:
            return Pending(self.monitor)
        call = Call(op, self, why, nbytes=sum(x.nbytes for x, _ in sends), payload=tuple(x for x, _ in sends))
        call.sends, call.recvs = (
            tuple(Transfer(peer, tuple(x.shape), x.dtype.name, x.nbytes) for x, peer in side) for side in (sends, recvs)
        )
        self.monitor.start(call)
        outgoing, incoming = ([(_contiguous(x), peer) for x, peer in side] for side in (sends, recvs))
        cut = [[(piece, p) for x, p in side for piece in self._pieces(x.reshape(-1))] for side in (outgoing, incoming)]
        copies = [(x, landed) for (x, _), (landed, _) in zip(recvs, incoming, strict=True)]
        return Pending(self.monitor, call, [self.transport.exchange(*cut)], copies)

    def send(self, x: Array, peer: int, *, why: str) -> None:
        self.exchange(sends=[(x, peer)], why=why)

    def recv(self, x: Array, peer: int, *, why: str) -> Array:
        self.exchange(recvs=[(x, peer)], why=why)
        return x

    def all_to_all(
        self, x: Array, *, why: str, send_rows: Sequence[int] | None = None, recv_rows: Sequence[int] | None = None
    ) -> Array:
        """Send each rank its run of x's rows (default: equal runs); return what arrives, in rank order."""
        send_rows = [len(x) // self.size] * self.size if send_rows is None else send_rows
        recv_rows = send_rows if recv_rows is None else recv_rows
        if sum(send_rows) != len(x) or not len(send_rows) == len(recv_rows) == self.size:
            raise ValueError(f"{len(x)} rows do not split into {list(send_rows)} for {self.size} ranks")
        if self.size == 1:
            return x
        out = module_of(x).empty((sum(recv_rows), *x.shape[1:]), x.dtype)
        self.start_exchange(_runs(x, send_rows), _runs(out, recv_rows), why=why, op="all_to_all").wait()
        return out

    # Calls that the host waits for.

    def barrier(self, *, why: str) -> None:
        self.monitor.drain()
        host = self.host
        host._in_place("barrier", why, np.zeros(1, np.uint8), lambda x: [host.transport.all_reduce(x, "max")], 0).wait()

    def read(self, x: Array) -> Array:
        """x on the host. A bare copy from a GPU would wait for queued calls with no deadline."""
        self.monitor.drain()
        return to_host(x)

    def _in_place(
        self, op: str, why: str, x: Array, launch: Callable[[Array], list[Request]], sent: int, root: int | None = None
    ) -> Pending:
        if root is not None:
            self._member(root)
        if self.size == 1:
            return Pending(self.monitor, result=x)
        call = Call(op, self, why, tuple(x.shape), x.dtype.name, sent, root, payload=(x,))
        self.monitor.start(call)
        dense = _contiguous(x)  # a copy if x is strided, and then the result must be copied back
        return Pending(self.monitor, call, launch(dense.reshape(-1)), [(x, dense)], x)

    def _member(self, position: int) -> int:
        if not 0 <= position < self.size:
            raise ValueError(f"group {self.name} has positions 0 to {self.size - 1}, not {position}")
        return position

    def _even(self, x: Array) -> Array:
        if x.size % self.size:
            raise ValueError(f"{x.size} elements do not make {self.size} equal shares")
        return x

    def _pieces(self, flat: Array) -> Iterator[Array]:
        step = self.transport.max_count
        return (flat[start : start + step] for start in range(0, flat.size, step))

    def _pieces_by_share(self, flat: Array) -> Iterator[tuple[Array, int]]:
        shares = flat.reshape(self.size, flat.size // self.size)
        return ((piece, root) for root in range(self.size) for piece in self._pieces(shares[root]))

    def _stacked(self, x: Array, axis: int, length: int) -> tuple[Array, list[tuple[Any, Any]]]:
        """Zeros for [ranks, *padded share], and each share's index in the whole and in its padded slot."""
        before = (slice(None),) * (axis % x.ndim)
        parts = [shard_range(length, self.size, rank) for rank in range(self.size)]
        shares = module_of(x).zeros((self.size, *replaced(x.shape, axis, len(parts[0]))), x.dtype)
        return shares, [((*before, slice(p.start, p.stop)), (*before, slice(len(p)))) for p in parts]


def _named(collective: str, op: str) -> str:
    if op not in ("sum", "max", "min"):
        raise ValueError(f"op is 'sum', 'max' or 'min', not {op!r}")
    return collective if op == "sum" else f"{collective}_{op}"


def _contiguous(x: Array) -> Array:
    return x if x.flags.c_contiguous else module_of(x).ascontiguousarray(x)


def _runs(x: Array, rows: Sequence[int]) -> Messages:
    ends = np.cumsum(rows).tolist()
    return [(x[end - count : end], peer) for peer, (count, end) in enumerate(zip(rows, ends, strict=True))]
