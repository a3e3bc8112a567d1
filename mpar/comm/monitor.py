"""Calls and waits, in view of the watchers and of the watchdog. All of a rank's groups share one Monitor.

A call is *started*, which numbers it and sends its envelopes, and then *posted* to the library. A thread is *held up*
in it for as long as it waits. A call that goes on while the program does is *open*: a nonblocking one, or any on a GPU.

Like the watchdog, this module does not import NumPy.
"""

import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING

from mpar.comm.envelope import Checker
from mpar.comm.lines import calling_line
from mpar.comm.record import ANY_TAG, Call, Side, Span, Transfer, Watcher

if TYPE_CHECKING:
    from mpar.comm.own_collectives import OwnCollectives
    from mpar.comm.transport import Request

RUN_AHEAD = 256  # calls queued on a GPU before the host waits for the oldest
SWEPT_PER_CALL = 8  # open calls, on average
REMEMBERED = 16  # calls. One that has ended here may be the other side of a call that hangs elsewhere
SPIN_SECONDS = 0.05  # for a rank that has a core to itself
LONGEST_NAP = 1e-3  # seconds between polls


class Monitor:
    """Append a `Watcher` to `watchers` to see each call and span of this rank."""

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.checker: Checker | None = None
        self.crowded = False  # ranks outnumber cores, so a waiting rank takes time from a working one
        self.locate: Callable[[FrameType], str] = calling_line  # which line of a stack a report gives
        self.thread: int | None = None  # if a watched program may call from several, the one whose waits count

        # The watchdog's thread reads these.
        self.counters: Counter[str] = Counter()  # calls started, by group; messages, by route
        self.events = 0  # calls, waits and spans so far, which is a sign of life
        self.recent: deque[Call] = deque(maxlen=REMEMBERED)
        self.waiting: dict[int, Sequence[Call]] = {}  # by the thread that is held up in them
        self.failed: Call | None = None  # the oldest that has raised, since the last that has not
        self.open: dict[Call, Callable[[], bool]] = {}  # a watched program's, each with its test of having ended
        self._queued: deque[tuple[Call, Callable[[], bool]]] = deque()  # mpar's own, on a GPU
        self._calls_until_sweep = 0

    @cached_property
    def own_collectives(self) -> "OwnCollectives":
        from mpar.comm.own_collectives import OwnCollectives

        return OwnCollectives()

    @contextmanager
    def span(
        self, name: str, *, step: int | None = None, micro: int | None = None, chunk: int | None = None
    ) -> Iterator[None]:
        span = Span(name, step, micro, chunk)
        self.events += 1
        for watcher in self.watchers:
            watcher.span_started(span)
        yield
        self.events += 1
        for watcher in self.watchers:
            watcher.span_finished(span)

    # The life of a call.

    def start(self, call: Call) -> None:
        """Record a call, before anything of it is sent."""
        self._calls_until_sweep -= 1
        if self.open and self._calls_until_sweep < 0:  # to look at thousands of them at each call would be quadratic
            self.collect_finished()
        self.number(call)
        for watcher in self.watchers:
            watcher.call_started(call)
        call.payload = ()
        if self.checker:
            self.checker.announce(call)
            if self.checker.is_strict and not call.is_watched:
                self.check(call)

    @contextmanager
    def meeting(self, call: Call) -> Iterator[None]:
        """Around a library call that waits for the group but moves no array, such as making its communicator."""
        self.number(call)
        with self.held_up_in(call):
            yield

    def number(self, call: Call) -> None:
        """Give a call its sides."""
        self.events += 1
        call.serial, call.source = self.events, call.source or self.locate(sys._getframe(1))
        self.recent.append(call)
        group, me = call.group, call.group.rank
        if call.is_collective:
            self.counters[group.identity] += 1
            number = self.counters[group.identity]
            call.sides = [Side(group.identity, number, group.ranks, call.terms(False), "collective")]
            return
        for transfers, is_sent, count in ((call.sends, True, 1), (call.recvs, False, 1), (call.peeks, False, 0)):
            for transfer in transfers:
                route = group.route(me, transfer.peer) if is_sent else group.route(transfer.peer, me)
                if transfer.tag is None:
                    terms, kind = call.terms(False, transfer), "message"
                else:
                    terms, kind = "" if transfer.tag == ANY_TAG else str(transfer.tag), "tagged"
                call.sides.append(Side(route, self.counters[route] + 1, [group.ranks[transfer.peer]], terms, kind))
                self.counters[route] += count

    def count_receipt(self, call: Call, received: Transfer) -> None:
        """For a message whose sender was not known when the call started."""
        self.counters[call.group.route(received.peer, call.group.rank)] += 1
        if self.checker:
            self.checker.announce(replace(call, sends=(), recvs=(received,)))

    def unseen(self, name: str) -> AbstractContextManager[None]:
        """Around a wait of which mpar knows only the name. A rank in one is at least not taken for a slow one."""
        return self.held_up_in(Call(name, source=self.locate(sys._getframe(1))))

    def check(self, call: Call) -> None:
        """Wait until the other ranks' envelopes have shown that they are making the same call."""
        if call.envelopes and (checker := self.checker):
            self.wait(call, lambda: checker.have_met(call))
            call.envelopes = ()

    @contextmanager
    def posting(self, call: Call) -> Iterator[None]:
        """Around handing a call to its transport. That can block: NCCL connects at first use, for one."""
        with self.held_up_in(call):
            yield
        for watcher in self.watchers:
            watcher.call_posted(call)

    def finish(self, call: Call, requests: Sequence["Request"] = ()) -> None:
        """Wait for a call that has been posted. On a GPU, it is only the stream that waits."""
        for watcher in self.watchers:
            watcher.call_awaited(call)
        self.check(call)
        for request in requests:
            self.wait(call, request.ready)
            if not request.finished():
                call.is_on_gpu = call.is_queued = True
                self._queued.append((call, request.finished))
        self.drain(keep=RUN_AHEAD)
        for watcher in self.watchers:
            watcher.call_finished(call)

    def drain(self, keep: int = 0) -> None:
        """Wait for calls that a GPU still has queued."""
        while len(self._queued) > keep:
            self.wait(*self._queued[0])
            self._queued.popleft()

    # Open calls.

    @contextmanager
    def awaiting(self, calls: Sequence[Call]) -> Iterator[None]:
        """Around a watched program's own wait for some of its open calls."""
        for call in calls:
            for watcher in self.watchers:
                watcher.call_awaited(call)
            self.check(call)
        with self.held_up_in(*calls):
            yield

    def collect(self, call: Call) -> None:
        if self.open.pop(call, None):
            for watcher in self.watchers:
                watcher.call_finished(call)

    def collect_finished(self) -> None:
        """Many open calls end out of mpar's sight."""
        for call, has_ended in self.open.copy().items():
            if has_ended():
                self.collect(call)
        self._calls_until_sweep = len(self.open) // SWEPT_PER_CALL

    def unfinished(self) -> list[Call]:
        return [call for call, has_ended in (*self._queued.copy(), *self.open.copy().items()) if not has_ended()]

    # Waiting.

    @contextmanager
    def held_up_in(self, *calls: Call) -> Iterator[None]:
        thread = threading.get_ident()
        outer, self.waiting[thread] = self.waiting.get(thread), calls
        try:
            yield
        finally:
            self.events += 1
            if outer is None:
                del self.waiting[thread]
            else:
                self.waiting[thread] = outer

    def wait(self, call: Call, done: Callable[[], bool]) -> None:
        began = time.monotonic()
        with self.held_up_in(call):
            while not done():
                waited = time.monotonic() - began
                if not self.crowded and waited < SPIN_SECONDS:
                    os.sched_yield()
                elif done():  # MPI moves a collective one round for each poll
                    return
                else:  # yielding is not enough: Linux shares a core evenly between the ranks' sessions
                    time.sleep(min(waited / 16, LONGEST_NAP))
