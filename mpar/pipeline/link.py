"""A stage's messages to and from its neighbours: activations forward, their gradients back.

The runner `put`s a result in the outbox, an exchange moves it to the other stage's inbox, and that runner `take`s it.
"""

from dataclasses import dataclass

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.comm.monitor import Pending
from mpar.errors import MparError
from mpar.layout.blocks import Shape
from mpar.ops import Ops
from mpar.pipeline.schedule import Compute, Exchange

MAX_AXES = 7  # of an activation; a shape travels as its axis count and then this many numbers


@dataclass(frozen=True)
class LinkOptions:
    # The receiver must allocate before it receives, so it is told the shape first: once a "run", once a
    # "step", or before each "message".
    handshake: str = "run"
    in_shares: bool = True  # tp ranks hold the same array, so each sends 1/tp and the receivers all-gather
    overlap: bool = False  # wait for a message when it is needed, not when it is posted


class Link:
    def __init__(self, pp: Group, tp: Group, ops: Ops, options: LinkOptions) -> None:
        self.pp, self.tp, self.ops, self.options = pp, tp, ops, options
        self._outbox: dict[Compute, Array] = {}
        self._inbox: dict[Compute, tuple[Array, Pending]] = {}
        self._in_flight: list[Pending] = []
        self._grad_shapes: dict[Compute, Shape] = {}  # a gradient has the shape of the activation that was sent
        self._shape_out: Shape | None = None
        self._shape_in: Shape | None = None

    def put(self, consumer: Compute, x: Array) -> None:
        if x.dtype != self.ops.dtype:  # the other stage allocates by the job's type
            raise MparError(f"a unit gave {x.dtype.name}, in a job of {self.ops.dtype.name}; see `ops.narrow`")
        self._outbox[consumer] = self.ops.xp.ascontiguousarray(x)
        if not consumer.backward:
            own_backward = consumer.source._replace(backward=True)  # where this activation's gradient will return
            self._grad_shapes[own_backward] = tuple(x.shape)

    def take(self, work: Compute) -> Array:
        x, pending = self._inbox.pop(work)
        pending.wait()
        # Everything posted before it has been matched or soon will be; let go of those arrays too.
        while pending in self._in_flight:
            self._in_flight.pop(0).wait()
        if self._in_shares(x):  # only this tp rank's share of x has come, so the others' are filled in
            self.tp.start_all_gather(x, why="join the shares from the other stage").wait()
        return x

    def exchange(self, step: Exchange) -> None:
        shapes = self._handshake(step)
        sends = [(self._own_share(self._outbox.pop(work)), self._stage_of(work)) for work in step.sends]
        landing = {work: self.ops.xp.empty(shapes[work], self.ops.dtype) for work in step.recvs}
        recvs = [(self._own_share(x), self._stage_of(work.source)) for work, x in landing.items()]
        pending = self.pp.start_exchange(sends, recvs, why=_reason(step))
        for work, x in landing.items():
            self._inbox[work] = (x, pending)
        if self.options.overlap:
            self._in_flight.append(pending)
        else:
            pending.wait()

    def end_step(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0).wait()
        self._grad_shapes.clear()
        if self.options.handshake == "step":
            self._shape_out = self._shape_in = None

    def _stage_of(self, work: Compute) -> int:
        return work.chunk % self.pp.size

    def _in_shares(self, x: Array) -> bool:
        return self.options.in_shares and self.tp.size > 1 and x.size % self.tp.size == 0

    def _own_share(self, x: Array) -> Array:
        return x.reshape(self.tp.size, -1)[self.tp.rank] if self._in_shares(x) else x

    # The handshake. Both ends of a link know alike when a shape is due, so no message says whether one is coming.

    def _handshake(self, step: Exchange) -> dict[Compute, Shape]:
        """The shapes of what `step` receives."""
        announcements = []
        for work in step.sends:
            if not work.backward and self._must_announce(tuple(self._outbox[work].shape)):
                announcements.append((_header(self._outbox[work].shape), self._stage_of(work)))

        due = [work for work in step.recvs if not work.backward]
        if self.options.handshake != "message":
            due = due[:1] if self._shape_in is None else []
        headers = {work: _header(()) for work in due}
        expected = [(header, self._stage_of(work.source)) for work, header in headers.items()]
        if announcements or expected:
            self.pp.host.exchange(announcements, expected, why="announce the activation's shape")

        shapes = {}
        for work in step.recvs:
            if work in headers:
                axes, *sizes = headers[work].tolist()
                self._shape_in = tuple(sizes[:axes])
            shapes[work] = self._grad_shapes[work] if work.backward else self._shape_in or ()
        return shapes

    def _must_announce(self, shape: Shape) -> bool:
        previous, self._shape_out = self._shape_out, shape
        if previous is None or self.options.handshake == "message":
            return True
        if shape != previous:
            raise MparError(
                f"an activation of shape {list(shape)} follows one of {list(previous)}, which the next "
                "stage still expects; use disable_p2p_cache_shape when shapes vary"
            )
        return False


def _header(shape: Shape) -> Array:
    header = np.zeros(1 + MAX_AXES, np.int64)
    header[: 1 + len(shape)] = (len(shape), *shape)
    return header


def _reason(step: Exchange) -> str:
    """Such as "send activation, receive gradient"."""
    words = []
    for verb, works in (("send", step.sends), ("receive", step.recvs)):
        words += [f"{verb} {'gradient' if work.backward else 'activation'}" for work in works]
    return ", ".join(dict.fromkeys(words))
