"""A group of ranks and its collectives. Every message in mpar goes through here, with a reason.

Group owns the sharp edges, so that neither layers nor transports have to: strided arrays, uneven and
empty shares, counts too large for one call, ranks that disagree, and groups of one. Each call is a start
and then a wait. The `start_` forms leave the wait to the caller, who can compute in between.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from mpar.arrays import Array, assign, cast, contiguous, module_of, to_host
from mpar.comm.envelope import Envelopes
from mpar.comm.monitor import Monitor, Pending
from mpar.comm.operands import SCALARS, check_array, check_axis, check_reducible, reduction_name, refuse
from mpar.comm.record import Call, Transfer
from mpar.comm.transport import Messages, Request, Transport
from mpar.layout.blocks import replaced, shard_range

Launch = Callable[[Array], list[Request]]  # hands a flat array to the transport

# Order pairs envelopes too, so each order that a program has to keep gets a tag. Tag 0 is the data's.
# The keys are (a message and not a collective, on a GPU and not on the host).
ENVELOPE_TAGS = {(False, False): 1, (True, False): 2, (False, True): 3, (True, True): 4}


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
        self.identity = f"{name}@{zlib.crc32(str(self.ranks).encode()):x}"  # groups may share a name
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

    # Collectives that work in place. A scalar cannot be changed, so its new value is only returned.

    def all_reduce(self, x: Array, *, why: str, op: str = "sum") -> Array:
        """Replace x, on every rank, by the sum (or "max", or "min") over the ranks."""
        if isinstance(x, SCALARS):
            return type(x)(self.host.all_reduce(np.array(x), why=why, op=op)[()])
        return self._all_reduce(x, why, op).wait()

    def reduce(self, x: Array, root: int, *, why: str, op: str = "sum") -> Array:
        """Replace x on the root by the sum over the ranks."""
        if isinstance(x, SCALARS):
            return type(x)(self.host.reduce(np.array(x), root, why=why, op=op)[()])
        return self._reduce(x, root, why, op).wait()

    def broadcast(self, x: Array, root: int, *, why: str) -> Array:
        """Replace x by the root's."""
        if isinstance(x, SCALARS):
            return type(x)(self.host.broadcast(np.array(x), root, why=why)[()])
        return self._broadcast(x, root, why).wait()

    def start_all_reduce(self, x: Array, *, why: str, op: str = "sum") -> Pending:
        return self._all_reduce(x, why, op).post()

    def start_reduce(self, x: Array, root: int, *, why: str, op: str = "sum") -> Pending:
        return self._reduce(x, root, why, op).post()

    def start_broadcast(self, x: Array, root: int, *, why: str) -> Pending:
        return self._broadcast(x, root, why).post()

    def start_reduce_scatter(self, x: Array, *, why: str, op: str = "sum") -> Pending:
        """Leave the sum of each rank's equal share of x in that share. The rest of x is scratch."""
        return self._reduce_scatter(x, why, op).post()

    def start_all_gather(self, x: Array, *, why: str) -> Pending:
        """Fill x from each rank's own equal share of it."""
        return self._all_gather(x, why).post()

    # Collectives along an axis of any length. They return a new array. Short shares are padded for the trip.

    def reduce_scatter(self, x: Array, *, why: str, axis: int = 0, op: str = "sum") -> Array:
        """This rank's share, along `axis`, of the sum over the ranks."""
        check_axis(x, axis)
        shares, places = self._stacked(x, axis, x.shape[axis])
        for share, (in_whole, in_share) in zip(shares, places, strict=True):
            share[in_share] = x[in_whole]
        self._reduce_scatter(shares, why, op, whole=tuple(x.shape)).wait()
        return shares[self.rank][places[self.rank][1]].copy()

    def all_gather(self, x: Array, *, why: str, axis: int = 0, length: int | None = None) -> Array:
        """The ranks' shares joined along `axis`. Give the whole `length` if the shares are uneven."""
        check_axis(x, axis)
        length = x.shape[axis] * self.size if length is None else length
        if x.shape[axis] != len(self.share(length)):
            raise ValueError(f"rank {self.rank}'s share of {length} is {len(self.share(length))}, not {x.shape[axis]}")
        shares, places = self._stacked(x, axis, length)
        shares[self.rank][places[self.rank][1]] = x
        self._all_gather(shares, why, whole=replaced(x.shape, axis, length)).wait()
        trimmed = [share[in_share] for share, (_, in_share) in zip(shares, places, strict=True)]
        return module_of(x).concatenate(trimmed, axis=axis)

    # Point to point.

    def exchange(self, sends: Messages = (), recvs: Messages = (), *, why: str) -> None:
        """Send and receive (array, peer) pairs as one step. Each peer must make the mirrored call."""
        self.start_exchange(sends, recvs, why=why).wait()

    def start_exchange(self, sends: Messages, recvs: Messages, *, why: str, op: str = "exchange") -> Pending:
        sends = [(np.array(x) if isinstance(x, SCALARS) else x, peer) for x, peer in sends]
        for messages, written in ((sends, False), (recvs, True)):
            for x, peer in messages:
                check_array(x, written=written)
                self._member(peer)
        if self.size > 1 and self.monitor.own_collectives.replaces(op):
            self.monitor.own_collectives.all_to_all(self, sends, recvs, why)
            return Pending(self.monitor)
        self._copy_to_self(sends, recvs)
        sends, recvs = self._between_ranks(sends), self._between_ranks(recvs)
        if not sends and not recvs:
            return Pending(self.monitor)

        call = Call(op, self, why, nbytes=sum(x.nbytes for x, _ in sends), payload=tuple(x for x, _ in sends))
        call.sends, call.recvs = _transfers(sends), _transfers(recvs)
        self.monitor.start(call)
        envelopes = self._envelopes(call, _terms(call.sends), _terms(call.recvs))
        outgoing = [(contiguous(x), peer) for x, peer in sends]
        incoming = [(contiguous(x), peer) for x, peer in recvs]
        copies = [(x, landed) for (x, _), (landed, _) in zip(recvs, incoming, strict=True)]

        def launch() -> list[Request]:
            return [self.transport.exchange(self._in_pieces(outgoing), self._in_pieces(incoming))]

        return Pending(self.monitor, call, envelopes, launch, copies).post()

    def send(self, x: Array, peer: int, *, why: str) -> None:
        (self.host if isinstance(x, SCALARS) else self).exchange(sends=[(x, peer)], why=why)

    def recv(self, x: Array, peer: int, *, why: str) -> Array:
        if isinstance(x, SCALARS):
            return type(x)(self.host.recv(np.array(x), peer, why=why)[()])
        self.exchange(recvs=[(x, peer)], why=why)
        return x

    def all_to_all(
        self, x: Array, *, why: str, send_rows: Sequence[int] | None = None, recv_rows: Sequence[int] | None = None
    ) -> Array:
        """Send each rank its run of x's rows (default: equal runs); return what arrives, in rank order."""
        check_axis(x, 0)
        send_rows = [len(x) // self.size] * self.size if send_rows is None else send_rows
        recv_rows = send_rows if recv_rows is None else recv_rows
        fits = sum(send_rows) == len(x) and len(send_rows) == len(recv_rows) == self.size
        if not fits or min(*send_rows, *recv_rows) < 0:
            raise ValueError(f"{len(x)} rows do not split into {list(send_rows)} for {self.size} ranks")
        out = module_of(x).empty((sum(recv_rows), *x.shape[1:]), x.dtype)
        self.start_exchange(_runs(x, send_rows), _runs(out, recv_rows), why=why, op="all_to_all").wait()
        return out

    # Calls that the host waits for.

    def barrier(self, *, why: str) -> None:
        self.monitor.drain()
        host, nothing = self.host, np.zeros(1, np.uint8)
        host._in_place("barrier", why, nothing, lambda x: [host.transport.all_reduce(x, "max")], sent=0).wait()

    def read(self, x: Array) -> Array:
        """x on the host, once the calls that are queued on a GPU have finished."""
        self.monitor.drain()
        return to_host(x)

    # Each collective in the transport's terms.

    def _all_reduce(self, x: Array, why: str, op: str) -> Pending:
        def launch(flat: Array) -> list[Request]:
            return [self.transport.all_reduce(piece, op) for piece in self._pieces(flat)]

        self._check(x, op)
        return self._in_place(reduction_name("all_reduce", op), why, x, launch, x.nbytes)

    def _reduce(self, x: Array, root: int, why: str, op: str) -> Pending:
        def launch(flat: Array) -> list[Request]:
            return [self.transport.reduce(piece, root, op) for piece in self._pieces(flat)]

        self._check(x, op, written=self.rank == root)
        return self._in_place(reduction_name("reduce", op), why, x, launch, x.nbytes, self._member(root))

    def _broadcast(self, x: Array, root: int, why: str) -> Pending:
        def launch(flat: Array) -> list[Request]:
            return [self.transport.broadcast(piece, root) for piece in self._pieces(flat)]

        self._check(x, written=self.rank != root)
        sent = x.nbytes if self.rank == root else 0
        return self._in_place("broadcast", why, x, launch, sent, self._member(root))

    def _reduce_scatter(self, x: Array, why: str, op: str, whole: tuple[int, ...] | None = None) -> Pending:
        def launch(flat: Array) -> list[Request]:
            if 0 < flat.size <= self.transport.max_count:
                return [self.transport.reduce_scatter(flat, op)]
            return [self.transport.reduce(piece, root, op) for piece, root in self._pieces_by_share(flat)]

        self._check(x, op)
        return self._in_place(reduction_name("reduce_scatter", op), why, self._even(x), launch, x.nbytes, whole=whole)

    def _all_gather(self, x: Array, why: str, whole: tuple[int, ...] | None = None) -> Pending:
        def launch(flat: Array) -> list[Request]:
            if 0 < flat.size <= self.transport.max_count:
                return [self.transport.all_gather(flat)]
            return [self.transport.broadcast(piece, root) for piece, root in self._pieces_by_share(flat)]

        self._check(x)
        return self._in_place("all_gather", why, self._even(x), launch, x.nbytes // self.size, whole=whole)

    def _in_place(
        self,
        op: str,
        why: str,
        x: Array,
        launch: Launch,
        sent: int,
        root: int | None = None,
        whole: tuple[int, ...] | None = None,
    ) -> Pending:
        """The call, started but not yet posted. If x is padded shares, `whole` is the shape that they stand for."""
        if self.size == 1:
            return Pending(self.monitor, result=x)
        if self.monitor.own_collectives.replaces(op):
            self.monitor.own_collectives.in_place(self, op, x, root, why)
            return Pending(self.monitor, result=x)
        call = Call(op, self, why, tuple(x.shape), _type_name(x.dtype), sent, root, payload=(x,), whole=whole)
        self.monitor.start(call)
        terms = f"{op} {call.dtype} {x.size} {root}"
        if whole:  # a share's shape tells the axis
            terms += f" {list(map(int, whole))} {list(x.shape)}"
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        envelopes = self._envelopes(call, [(terms, after)], [(terms, before)])
        dense = contiguous(x)  # a copy if x is strided, and then the result must be copied back
        is_read_only = isinstance(x, np.ndarray) and not x.flags.writeable
        copies = [] if is_read_only else [(x, dense)]
        return Pending(self.monitor, call, envelopes, lambda: launch(dense.reshape(-1)), copies, x)

    def _envelopes(
        self, call: Call, outgoing: list[tuple[str, int]], incoming: list[tuple[str, int]]
    ) -> Envelopes | None:
        if self.host.transport.comm is None:  # a dry run
            return None
        is_message, is_on_device = bool(call.sends or call.recvs), self.host is not self
        tag = ENVELOPE_TAGS[is_message, is_on_device]
        return Envelopes(call, self.host.transport.comm, tag, outgoing, incoming)

    def _check(self, x: Array, op: str | None = None, written: bool = True) -> None:
        """A group of one does nothing with x, so it takes any type."""
        check_array(x, written=written and self.size > 1)
        if op and self.size > 1:
            check_reducible(x, op)

    def _member(self, position: int) -> int:
        if not 0 <= position < self.size:
            raise ValueError(f"group {self.name} has positions 0 to {self.size - 1}, not {position}")
        return position

    def _even(self, x: Array) -> Array:
        if x.size % self.size:
            raise ValueError(f"{x.size} elements do not make {self.size} equal shares")
        return x

    def _copy_to_self(self, sends: Messages, recvs: Messages) -> None:
        sources = [x for x, peer in sends if peer == self.rank]
        targets = [x for x, peer in recvs if peer == self.rank]
        sent, expected = [x.size for x in sources], [x.size for x in targets]
        if sent != expected:
            refuse(f"this rank sends itself messages of {sent} elements, but expects {expected}")
        for source, target in zip(sources, targets, strict=True):
            assign(target, cast(source.reshape(target.shape), target.dtype, "a message to this rank itself"))

    def _between_ranks(self, messages: Messages) -> Messages:
        return [(x, peer) for x, peer in messages if peer != self.rank and x.size]

    def _pieces(self, flat: Array) -> Iterator[Array]:
        step = self.transport.max_count
        return (flat[start : start + step] for start in range(0, flat.size, step))

    def _in_pieces(self, messages: Messages) -> Messages:
        return [(piece, peer) for x, peer in messages for piece in self._pieces(x.reshape(-1))]

    def _pieces_by_share(self, flat: Array) -> Iterator[tuple[Array, int]]:
        shares = flat.reshape(self.size, flat.size // self.size)
        return ((piece, root) for root in range(self.size) for piece in self._pieces(shares[root]))

    def _stacked(self, x: Array, axis: int, length: int) -> tuple[Array, list[tuple[Any, Any]]]:
        """Zeros for [ranks, *padded share], and each share's index in the whole and in its padded slot."""
        before = (slice(None),) * (axis % x.ndim)
        parts = [shard_range(length, self.size, rank) for rank in range(self.size)]
        shares = module_of(x).zeros((self.size, *replaced(x.shape, axis, len(parts[0]))), x.dtype)
        return shares, [((*before, slice(p.start, p.stop)), (*before, slice(len(p)))) for p in parts]


@cache  # NumPy works a name out anew each time, which takes longer than sending a small message
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def _transfers(messages: Messages) -> tuple[Transfer, ...]:
    return tuple(Transfer(peer, tuple(x.shape), _type_name(x.dtype), x.nbytes) for x, peer in messages)


def _terms(transfers: Sequence[Transfer]) -> list[tuple[str, int]]:
    """The two ends of a message may shape it differently."""
    return [(f"{transfer.nbytes} bytes of {transfer.dtype}", transfer.peer) for transfer in transfers]


def _runs(x: Array, rows: Sequence[int]) -> Messages:
    ends = np.cumsum(rows).tolist()
    return [(x[end - count : end], peer) for peer, (count, end) in enumerate(zip(rows, ends, strict=True))]
