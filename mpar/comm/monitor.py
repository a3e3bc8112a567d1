"""Waiting, with a deadline and in view of the watchers. All of a rank's groups share one Monitor."""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from mpar.arrays import Array
from mpar.comm.record import EVERY_MEMBER, Call, Span, Watcher, calling_line
from mpar.comm.transport import Request

RUN_AHEAD = 256  # calls queued on a GPU before the host waits, with a deadline, for the oldest
SPIN_SECONDS = 0.05  # for a rank that has a core to itself
LONGEST_NAP = 1e-3  # seconds between polls
ALARM_SECONDS = 0.05


class Alarm(Protocol):
    def check(self, call: Call, waited: float) -> None:
        """Called now and then during a long wait. It may end the job."""


class Monitor:
    def __init__(self, crowded: bool = False) -> None:
        self.watchers: list[Watcher] = []
        self.alarm: Alarm | None = None
        self.crowded = crowded  # ranks outnumber cores, so a waiting rank takes time from a working one
        self.counters: Counter[str] = Counter()  # calls started, by group; messages, by group and peer
        self._queued: deque[tuple[Call, Request]] = deque()

    @contextmanager
    def span(
        self, name: str, *, step: int | None = None, micro: int | None = None, chunk: int | None = None
    ) -> Iterator[None]:
        span = Span(name, step, micro, chunk)
        for watcher in self.watchers:
            watcher.span_started(span)
        yield
        for watcher in self.watchers:
            watcher.span_finished(span)

    def start(self, call: Call) -> None:
        group, call.source = call.group, calling_line()
        me = group.ranks[group.rank]
        channel = f"{group.name}@{group.ranks[0]}"
        for transfers, mine, theirs in ((call.sends, "to", "from"), (call.recvs, "from", "to")):
            for peer in (group.ranks[transfer.peer] for transfer in transfers):
                call.needs.append((peer, f"{channel} {theirs} {me}", self._count(f"{channel} {mine} {peer}")))
        if not call.needs:
            call.needs.append((EVERY_MEMBER, channel, self._count(channel)))
        for watcher in self.watchers:
            watcher.call_started(call)
        call.payload = ()

    def _count(self, counter: str) -> int:
        self.counters[counter] += 1
        return self.counters[counter]

    def finish(self, call: Call, requests: Sequence[Request]) -> None:
        for watcher in self.watchers:
            watcher.call_awaited(call)
        for request in requests:
            self.wait(call, request.ready)
            if not request.finished():
                self._queued.append((call, request))
        self.drain(keep=RUN_AHEAD)
        for watcher in self.watchers:
            watcher.call_finished(call)

    def drain(self, keep: int = 0) -> None:
        """Wait for calls that a GPU still has queued."""
        while len(self._queued) > keep:
            call, request = self._queued.popleft()
            self.wait(call, request.finished)

    def wait(self, call: Call, done: Callable[[], bool]) -> None:
        began = time.monotonic()
        next_alarm = ALARM_SECONDS
        while not done():
            waited = time.monotonic() - began
            if not self.crowded and waited < SPIN_SECONDS:
                os.sched_yield()
            elif done():  # MPI moves a collective one round for each poll
                return
            else:  # yielding is not enough: Linux shares a core evenly between the ranks' sessions
                time.sleep(min(waited / 64, LONGEST_NAP))
            if waited > next_alarm and self.alarm:
                next_alarm = waited + ALARM_SECONDS
                self.alarm.check(call, waited)


class Pending:
    """A call that has started. Its arrays belong to it until `wait` returns."""

    def __init__(
        self,
        monitor: Monitor,
        call: Call | None = None,
        requests: Sequence[Request] = (),
        copies: Sequence[tuple[Array, Array]] = (),
        result: Array = None,
    ) -> None:
        self.monitor, self.call, self.requests, self.copies, self.result = (monitor, call, requests, copies, result)
        if call:
            for watcher in monitor.watchers:
                watcher.call_posted(call)

    def wait(self) -> Array:
        if self.call:
            self.monitor.finish(self.call, self.requests)
            for target, source in self.copies:
                if target is not source:
                    target[...] = source
            self.call, self.requests, self.copies = None, (), ()
        return self.result
