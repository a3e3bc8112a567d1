"""A stage's messages to and from its neighbours: activations forward, their gradients back."""

import math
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
    partial: bool = True  # tp ranks hold the same array, so each sends 1/tp and the receivers all-gather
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
        self._outbox[consumer] = self.ops.xp.ascontiguousarray(x)
        if not consumer.backward:
            self._grad_shapes[consumer.source._replace(backward=True)] = tuple(x.shape)

    def take(self, work: Compute) -> Array:
        x, pending = self._inbox.pop(work)
        pending.wait()
        # Everything posted before it has been matched or soon will be; let go of those arrays too.
        while pending in self._in_flight:
            self._in_flight.pop(0).wait()
        if self._in_shares(x):
            self.tp.start_all_gather(x, why="join the shares from the other stage").wait()
        return x

    def exchange(self, step: Exchange) -> None:
        stages = self.pp.size
        shapes = self._handshake(step)
        sends = [(self._own_share(self._outbox.pop(work)), work.part % stages) for work in step.sends]
        landing = {work: self.ops.xp.empty(shapes[work], self.ops.dtype) for work in step.recvs}
        recvs = [(self._own_share(x), work.source.part % stages) for work, x in landing.items()]
        pending = self.pp.start_exchange(sends, recvs, why=exchange_reason(step))
        self._inbox.update({work: (x, pending) for work, x in landing.items()})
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

    def _handshake(self, step: Exchange) -> dict[Compute, Shape]:
        """The shapes of what `step` receives. Both ends of a link know alike when a shape is due."""
        stages, always = self.pp.size, self.options.handshake == "message"
        sends, recvs = [], []
        headers: dict[Compute, Array] = {}
        for work in (work for work in step.sends if not work.backward):
            shape = tuple(self._outbox[work].shape)
            if always or self._shape_out is None:
                sends.append((np.array([len(shape), *shape, *[0] * (MAX_AXES - len(shape))]), work.part % stages))
            elif shape != self._shape_out:
                raise MparError(
                    f"an activation of shape {list(shape)} follows one of {list(self._shape_out)}, which the next "
                    "stage still expects; use disable_p2p_cache_shape when shapes vary"
                )
            self._shape_out = shape
        for work in (work for work in step.recvs if not work.backward):
            if always or (self._shape_in is None and not headers):
                headers[work] = np.zeros(1 + MAX_AXES, np.int64)
                recvs.append((headers[work], work.source.part % stages))
        self.pp.host.exchange(sends, recvs, why="announce the activation's shape")
        shapes = {}
        for work in step.recvs:
            if work in headers:
                self._shape_in = tuple(headers[work][1 : 1 + headers[work][0]].tolist())
            shapes[work] = self._grad_shapes[work] if work.backward else self._shape_in or ()
        return shapes

    def _in_shares(self, x: Array) -> bool:
        return travels_in_shares(self.options, x.shape, self.tp.size)

    def _own_share(self, x: Array) -> Array:
        return x.reshape(self.tp.size, -1)[self.tp.rank] if self._in_shares(x) else x


def travels_in_shares(options: LinkOptions, shape: Shape, tp: int) -> bool:
    return options.partial and tp > 1 and math.prod(shape) % tp == 0


def exchange_reason(step: Exchange) -> str:
    words = [
        f"{verb} {'gradient' if work.backward else 'activation'}"
        for verb, works in (("send", step.sends), ("receive", step.recvs))
        for work in works
    ]
    return ", ".join(dict.fromkeys(words))
