"""Waiting, in view of the watchers and of the watchdog. All of a rank's groups share one Monitor."""

import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Protocol

from mpar.comm.envelope import Envelopes
from mpar.comm.own_collectives import OwnCollectives
from mpar.comm.record import EVERY_MEMBER, UNREACHABLE, Call, Members, Span, Watcher, calling_line
from mpar.comm.transport import Request

RUN_AHEAD = 256  # calls queued on a GPU before the host waits for the oldest
SWEPT_PER_CALL = 8  # open requests, on average
SPIN_SECONDS = 0.05  # for a rank that has a core to itself
LONGEST_NAP = 1e-3  # seconds between polls


class WatchedWork(Protocol):
    """What a watched program's nonblocking call has started."""

    def __bool__(self) -> bool:
        """True until it is complete."""

    def may_block(self, frame: FrameType) -> bool:
        """Could the program be waiting for it in that frame, by a call that mpar does not see?"""


class Monitor:
    def __init__(self, crowded: bool = False) -> None:
        self.watchers: list[Watcher] = []
        self.crowded = crowded  # ranks outnumber cores, so a waiting rank takes time from a working one
        self.counters: Counter[str] = Counter()  # calls started, by group; messages, by group and peer
        self.events = 0  # calls and spans so far, which is a sign of life
        self.waiting: Call | None = None  # the call that the main thread is held up in
        self.outstanding: dict[Call, WatchedWork] = {}
        self.thread: int | None = None  # if a watched program may call from several, the one whose waits count
        self.locate: Callable[[FrameType], str] = calling_line  # which line of a stack a report gives
        self.own_collectives = OwnCollectives()
        self._calls_until_sweep = 0
        self._queued: deque[tuple[Call, Request]] = deque()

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

    @contextmanager
    def blocking(self, call: Call) -> Iterator[None]:
        """Around a library call that waits for the group but moves no array, such as making its communicator."""
        self._number(call)
        with self.held_up_in(call):
            yield

    @contextmanager
    def held_up_in(self, call: Call) -> Iterator[None]:
        if self.thread not in (None, threading.get_ident()):  # another may rightly wait for as long as the job runs
            yield
            return
        self.waiting = call
        try:
            yield
        finally:
            self.waiting = None

    def start(self, call: Call) -> None:
        """Record a call, before anything of it is sent."""
        self._number(call)
        for watcher in self.watchers:
            watcher.call_started(call)
        call.payload = ()

    def _number(self, call: Call) -> None:
        """Note what the peers' counters will show once they have started their side of the call."""
        group = call.group
        call.source = call.source or self.locate(sys._getframe(1))
        me, channel = group.ranks[group.rank], group.identity
        self.events += 1
        if call.is_from_anyone and not call.sends:
            call.needs += [(peer, channel, UNREACHABLE) for peer in group.ranks if peer != me]
            return
        if call.terms or not (call.sends or call.recvs):  # a collective
            number = self._count(channel)
            call.needs.append((EVERY_MEMBER, channel, number))
            call.meeting = f"{channel} {number}"
            return
        for transfers, mine, theirs in ((call.sends, "to", "from"), (call.recvs, "from", "to")):
            for peer in (group.ranks[transfer.peer] for transfer in transfers):
                call.needs.append((peer, f"{channel} {theirs} {me}", self._count(f"{channel} {mine} {peer}")))

    def count_receipt(self, group: Members, peer: int) -> None:
        """For a message whose sender was not known when the call started."""
        self._count(f"{group.identity} from {group.ranks[peer]}")

    def next_message_from(self, group: Members, peer: int) -> tuple[int, str, int]:
        """What a receive from that position in the group would need, if it started now."""
        me, sender = group.ranks[group.rank], group.ranks[peer]
        return sender, f"{group.identity} to {me}", self.counters[f"{group.identity} from {sender}"] + 1

    def _count(self, counter: str) -> int:
        self.counters[counter] += 1
        return self.counters[counter]

    @contextmanager
    def posting(self, call: Call) -> Iterator[None]:
        """Around handing a call to its transport. That can block: NCCL connects at first use, for one."""
        with self.held_up_in(call):
            yield
        for watcher in self.watchers:
            watcher.call_posted(call)

    def finish(self, call: Call, requests: Sequence[Request], envelopes: Envelopes | None = None) -> None:
        """Wait for a call that has been posted, and first for its envelopes if they are still unopened."""
        for watcher in self.watchers:
            watcher.call_awaited(call)
        if envelopes:
            self.wait(call, envelopes.agree)
        for request in requests:
            self.wait(call, request.ready)
            if not request.finished():
                self._queued.append((call, request))
        self.drain(keep=RUN_AHEAD)
        for watcher in self.watchers:
            watcher.call_finished(call)

    def collect_finished(self) -> None:
        """A program may have completed some of its requests out of mpar's sight."""
        for call, request in self.outstanding.copy().items():
            if not request:
                self.collect(call)
        self._calls_until_sweep = len(self.outstanding) // SWEPT_PER_CALL

    def collect_now_and_then(self) -> None:
        """Before each call. With thousands of requests open, looking at all of them each time would be quadratic."""
        self._calls_until_sweep -= 1
        if self._calls_until_sweep < 0:
            self.collect_finished()

    def collect(self, call: Call) -> None:
        if self.outstanding.pop(call, None) is not None:
            for watcher in self.watchers:
                watcher.call_finished(call)

    def open_requests(self, frame: FrameType) -> list[Call]:
        """Those that a thread whose innermost frame this is could be waiting for. The watchdog's thread asks this."""
        return [call for call, request in self.outstanding.copy().items() if request.may_block(frame) and request]

    def drain(self, keep: int = 0) -> None:
        """Wait for calls that a GPU still has queued."""
        while len(self._queued) > keep:
            call, request = self._queued.popleft()
            self.wait(call, request.finished)

    def oldest_unfinished(self) -> Call | None:
        """Of the calls that a GPU has queued. The watchdog's thread asks this."""
        return next((call for call, request in self._queued.copy() if not request.finished()), None)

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
                    time.sleep(min(waited / 64, LONGEST_NAP))
