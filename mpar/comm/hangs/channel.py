"""The watchdogs' messages to each other.

There is one exchange: a rank asks, for some cause, and every watchdog answers with its rank's status. Only one rank
has the floor at a time, so a job gets one report. Of those that ask at once, it is the one with the most telling cause.
"""

import math
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from mpar.comm.hangs.status import Status
from mpar.comm.post import Post

LONGEST_TICK = 0.5  # seconds between two readings of the clock that count
ANSWER_SECONDS = 2.0  # for the other ranks to answer
DEFER_SECONDS = 8.0  # for another rank's abort to arrive, if that rank is alive


class Clock:
    """It is read at every tick, so a long gap is time for which Ctrl-Z or a scheduler has stopped the job."""

    def __init__(self) -> None:
        self._seconds, self._last_read = 0.0, time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        self._seconds += min(real - self._last_read, LONGEST_TICK)
        self._last_read = real
        return self._seconds

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class Cause(IntEnum):
    """Why a rank wants the floor. A failure leaves the other ranks waiting, so it explains more than their hang."""

    ENDING = 0  # it has spoken, and is ending the job
    FAILURE = 1
    SIGNAL = 2
    LOSS = 3  # the job is ending by itself, perhaps because it has lost a rank
    REPORTED = 4  # it has spoken, and the job goes on
    QUESTION = 5


class Channel:
    """`status` says what this rank is doing."""

    def __init__(self, post: Post, status: Callable[[], Status], clock: Clock) -> None:
        self.post, self.status, self.clock = post, status, clock
        self.progress = 0  # rises when any rank gets on with its files. Every message passes it on
        self.reports = 0  # so far
        self.exit: int | None = None  # the status with which another rank is ending the job
        self.absent: dict[int, Status] = {}  # what is known of a rank, should it not answer
        self._heard = dict.fromkeys(Cause, -math.inf)  # when each was last heard or said
        self._best = (math.inf, 0)  # the cause and the rank with the best claim, since this rank last asked
        self._answers: dict[int, Status] = {}

    def since(self, cause: Cause) -> float:
        return self.clock.now() - self._heard[cause]

    def listen(self) -> None:
        while message := self.post.receive():
            rank, progress, kind, content = message
            self.progress = max(self.progress, progress)
            if kind == "answer":
                self._answers[rank] = Status.from_json(content)
            elif kind == "absent":
                self.absent[rank] = Status.from_json(content)
            elif rank != self.post.rank:
                self._note(Cause(kind))
                self._best = min(self._best, (kind, rank))
                if kind == Cause.ENDING:
                    self.exit = content
                elif kind != Cause.REPORTED:
                    self.post.send(rank, self.message("answer", vars(self.status())))

    def ask(self, cause: Cause, pause: float = DEFER_SECONDS) -> dict[int, Status]:
        """Every rank's status, if the floor is this rank's. It is not, within `pause` of a cause that is as telling."""
        self.listen()
        if any(self.since(other) < pause for other in Cause if other <= cause):
            return {}
        claim = cause, self.post.rank
        self._answers, self._best = {self.post.rank: Status()}, claim
        self.say(cause)

        def all_are_heard() -> bool:
            ended = {rank for rank, status in self.absent.items() if status.exit is not None}
            return ended.union(self._answers).issuperset(self.post.reachable())

        self.linger(ANSWER_SECONDS, until=all_are_heard)
        if self._best != claim:
            return {}
        unheard = {rank: self.absent.get(rank, Status(is_silent=True)) for rank in self.post.reachable()}
        return unheard | self._answers | {self.post.rank: self.status()}

    def say(self, cause: Cause, content: Any = None) -> None:
        self._note(cause)
        self.post.send(None, self.message(cause, content))

    def message(self, kind: object, content: Any) -> list[Any]:
        return [self.post.rank, self.progress, kind, content]

    def _note(self, cause: Cause) -> None:
        self._heard[cause] = self.clock.now()
        self.reports += cause == Cause.REPORTED

    def linger(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        end = self.clock.now() + seconds
        while self.clock.now() < end and not until():
            self.clock.sleep(0.01)
            self.listen()
