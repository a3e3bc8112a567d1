"""Ending a job that cannot go on, with one report.

A rank that fails, or has waited too long, claims the floor by telling all others over a communicator
kept for this. Of ranks that claim at about the same time the lowest speaks, and then aborts the job.
A rank that is waiting in a call answers a claim with what it waits for.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from mpi4py import MPI

from mpar.comm.hang import Status, explain, status_of
from mpar.comm.monitor import Monitor
from mpar.comm.record import Call

CLAIM_SECONDS = 0.5  # for rival claims to arrive
ANSWER_SECONDS = 2.0  # for waiting ranks to answer


class Lifeline:
    def __init__(self, comm: Any, monitor: Monitor, timeout: float) -> None:
        self.comm, self.monitor, self.timeout = comm, monitor, timeout
        self.before_abort: list[Callable[[], None]] = []
        self._claims: dict[int, str] = {}  # rank: "failure" or "hang"
        self._statuses: dict[int, Status] = {}
        self._sending: list[tuple[Any, bytes]] = []

    def check(self, call: Call, waited: float) -> None:
        self._listen(call)
        # Leave the report to a rank that has claimed it, unless that rank seems to have died over it.
        if self.timeout and waited > self.timeout + (5 * ANSWER_SECONDS if self._claims else 0):
            self._statuses[self.comm.rank] = status_of(call, self.monitor.counters)
            self._claim("hang", ANSWER_SECONDS, call)
            self._abort("mpar: " + explain(self._statuses, self.comm.size, self.timeout), 1)

    def fail(self, message: str, status: int) -> NoReturn:
        self._claim("failure", CLAIM_SECONDS, None)
        self._abort(message, status)

    def _claim(self, kind: str, seconds: float, call: Call | None) -> None:
        """Return when it is this rank's turn to speak."""
        self._linger(0.02, call)
        if any(theirs <= kind for theirs in self._claims.values()):  # the floor is taken
            self._linger(3 * ANSWER_SECONDS, call)
        for rank in range(self.comm.size):
            if rank != self.comm.rank:
                self._send(rank, {"claim": kind})
        self._linger(seconds, call)
        if any((theirs, rank) < (kind, self.comm.rank) for rank, theirs in self._claims.items()):
            self._linger(3 * ANSWER_SECONDS, call)  # the abort arrives first, if that rank is alive

    def _linger(self, seconds: float, call: Call | None) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._listen(call)
            time.sleep(0.01)

    def _listen(self, call: Call | None) -> None:
        envelope = MPI.Status()
        while self.comm.Iprobe(MPI.ANY_SOURCE, status=envelope):
            text = bytearray(envelope.Get_count())
            self.comm.Recv(text, envelope.source)
            message = json.loads(text)
            if "claim" not in message:
                self._statuses[envelope.source] = message
                continue
            self._claims[envelope.source] = message["claim"]
            if call and message["claim"] == "hang":
                self._send(envelope.source, status_of(call, self.monitor.counters))

    def _send(self, rank: int, message: dict[str, Any]) -> None:
        text = json.dumps(message).encode()
        self._sending.append((self.comm.Isend(text, rank), text))

    def _abort(self, message: str, status: int) -> NoReturn:
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
        for action in self.before_abort:
            action()
        time.sleep(0.2)  # a launcher drops output that it has not yet forwarded
        try:
            MPI.COMM_WORLD.Abort(status)
            time.sleep(ANSWER_SECONDS)  # MPICH's can return before the launcher has acted
        finally:
            os._exit(status)
