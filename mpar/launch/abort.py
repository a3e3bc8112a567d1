"""Ending a job that cannot go on, with one report.

A rank that fails, or has waited too long, claims the floor by telling all others over a communicator
kept for this. Of ranks that claim at about the same time, the one with the most telling cause speaks,
and then aborts the job. Every watchdog answers the claim of a hang with what its rank is doing.
"""

import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NoReturn

from mpar.errors import printable
from mpar.launch.hang import Status

CLAIM_SECONDS = 0.5  # for rival claims to arrive
ANSWER_SECONDS = 2.0  # for the other ranks to answer
DEFER_SECONDS = 8.0  # for another rank's abort to arrive, if that rank is alive
CLEAN_UP_SECONDS = 2.0
LAST_SECONDS = 10.0  # from the start of an abort until the process ends, whatever else happens


class Cause(IntEnum):
    """A failure leaves the other ranks waiting, so it explains more than their hang does."""

    FAILURE = 0
    SIGNAL = 1
    HANG = 2


class Channel:
    """The watchdogs' messages to each other. `status` says what this rank is doing."""

    def __init__(self, comm: Any, status: Callable[[], Status]) -> None:
        self.comm, self.status = comm, status
        self.claims: dict[int, Cause] = {}
        self.statuses: dict[int, Status] = {}
        self.progress_reports = 0  # heard so far
        self._sending: list[tuple[Any, bytes]] = []

    def listen(self) -> None:
        from mpi4py import MPI

        envelope = MPI.Status()
        while not MPI.Is_finalized() and self.comm.Iprobe(MPI.ANY_SOURCE, status=envelope):
            text = bytearray(envelope.Get_count())
            self.comm.Recv(text, envelope.source)
            self._take(envelope.source, *json.loads(text))

    def _take(self, rank: int, kind: str, content: Any) -> None:
        if kind == "progress":
            self.progress_reports += 1
        elif kind == "status":
            self.statuses[rank] = content
        else:
            self.claims[rank] = Cause(content)
            if content != Cause.FAILURE:
                self._send(rank, "status", self.status())

    def report_progress(self) -> None:
        """It goes by way of rank 0, so that a large job does not send from every rank to every other."""
        if self.comm.rank == 0:
            self._send_to_all("progress", None)
        else:
            self._send(0, "progress", None)

    def claim(self, cause: Cause) -> None:
        """Return when it is this rank's turn to speak."""
        self._linger(0.02)
        if any(theirs <= cause for theirs in self.claims.values()):  # the floor is taken
            self._linger(DEFER_SECONDS)
        self._send_to_all("claim", cause)
        self._linger(CLAIM_SECONDS if cause == Cause.FAILURE else ANSWER_SECONDS)
        if any((theirs, rank) < (cause, self.comm.rank) for rank, theirs in self.claims.items()):
            self._linger(DEFER_SECONDS)

    def _linger(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.listen()
            time.sleep(0.01)

    def _send_to_all(self, kind: str, content: Any) -> None:
        for rank in range(self.comm.size):
            if rank != self.comm.rank:
                self._send(rank, kind, content)

    def _send(self, rank: int, kind: str, content: Any) -> None:
        self._sending = [(request, text) for request, text in self._sending if not request.Test()]
        text = json.dumps([kind, content]).encode()
        self._sending.append((self.comm.Isend(text, rank), text))


def exit_after(seconds: float, *, show_stacks: bool = False) -> None:
    """End this process then, unless this is called again. The timer runs even while a stuck thread holds the GIL."""
    stream = 2 if show_stacks else os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(min(seconds, 2**30), exit=True, file=stream)


def abort(report: str, status: int, clean_ups: Sequence[Callable[[], None]], comm: Any) -> NoReturn:
    """Without `comm`, it is left to the launcher to end the other ranks when this one has gone."""
    exit_after(LAST_SECONDS)
    try:
        print(printable(report), file=sys.stderr, flush=True)
        # All at once: aborting one NCCL communicator frees memory, which waits for another's stuck kernel.
        threads = [threading.Thread(target=action, daemon=True) for action in (*clean_ups, sys.stdout.flush)]
        for thread in threads:
            thread.start()
        end = time.monotonic() + CLEAN_UP_SECONDS
        for thread in threads:
            thread.join(max(end - time.monotonic(), 0))
        time.sleep(0.2)  # a launcher drops output that it has not yet forwarded
        if comm is not None:
            comm.Abort(status)
            time.sleep(ANSWER_SECONDS)  # MPICH's can return before the launcher has acted
    finally:
        os._exit(status)
