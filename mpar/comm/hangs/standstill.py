"""The one explanation of a hang, from where each rank stands.

The watchdogs of a live job and a folder of dumps (trace/flight_hang.py) each give a `Status` for a rank. The cause is
the first of these that they show:

    mismatch     ranks that have met in one call, and disagree about what it is
    straggler    a rank that is waited for, and that waits for nobody
    cycle        ranks that wait for each other
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, TypeVar

from mpar.comm.hangs.status import IN_A_THREAD, MADE, STARTED, Status
from mpar.comm.record import Side
from mpar.errors import some

T = TypeVar("T", bound=Hashable)
MOST_LINES = 6  # of one kind
MOST_CALLS = 3  # that are listed, of those that wait for the same ranks
MOST_FRAMES, PARTING_FRAMES = 12, 4  # of a stack, and of the part of it that tells two ranks apart
CAUSES_OF_A_CYCLE = (
    "Often one of them skipped a call or named the wrong rank, or they call their groups in different orders, "
    "or they all send first or all receive first"
)
PLURALS = {"is": "are", "has": "have", "waits": "wait", "differs": "differ"}


@dataclass(eq=False)
class Wait:
    """One collective with the ranks that are in it, or one rank's messages."""

    sides: list[Side]  # those of its first rank
    awaited: list[int]  # the ranks that have not reached it
    is_certain: bool  # the counters prove that. If not, what it waits for may be on its way
    calls: dict[int, str] = field(default_factory=dict)  # in words, by rank


class Hang(NamedTuple):
    """What a standstill shows."""

    kind: str  # mismatch, straggler, no_file, cycle or undecided
    culprits: list[int]
    lines: list[str]  # the verdict, and then the details


class Standstill:
    """Who waits for whom. A rank that has no status is never blamed."""

    def __init__(self, statuses: Mapping[int, Status]) -> None:
        self.statuses = dict(sorted(statuses.items()))
        self.exited = {rank for rank, status in statuses.items() if status.exit is not None and not status.waits}
        self.silent = {rank for rank, status in statuses.items() if status.is_silent}
        self.meetings: dict[object, dict[int, Side]] = defaultdict(dict)
        for rank, status in self.statuses.items():
            for side in status.sides:
                self.meetings[side.meeting][rank] = side

        waits: dict[object, Wait] = {}
        self.wait_of: dict[int, Wait] = {}
        for rank, status in self.statuses.items():
            if sides := status.waits:
                key = sides[0].meeting if len(sides) == 1 and sides[0].kind == "collective" else rank
                wait = self.wait_of[rank] = waits[key] = waits.get(key) or self._wait(rank, sides)
                wait.calls[rank] = some(dict.fromkeys(side.words for side in sides), MOST_CALLS)
        self.waits = list(waits.values())
        self.awaited = {rank for wait in self.waits for rank in wait.awaited}

    def _wait(self, rank: int, sides: list[Side]) -> Wait:
        is_from_anyone = any(side.is_from_anyone for side in sides)
        late = [{peer for peer in side.peers if self._count(peer, side.counter) < side.number} for side in sides]
        is_certain = (all(late) if is_from_anyone else any(late)) and all(side.peers for side in sides)
        awaited = set().union(*late)
        if not is_certain:  # the messages that have been counted may have had other tags
            tagged = [side for side in sides if side.kind == "tagged"]
            awaited |= {peer for side in tagged for peer in side.peers if peer not in self._ranks_in(side) - {rank}}
        if is_from_anyone:  # a rank that has ended is not missed while another could still send
            awaited = awaited - self.exited or awaited
        return Wait(sides, sorted(awaited), is_certain)

    def _count(self, rank: int, counter: str) -> int:
        return self.statuses[rank].reached.get(counter, 0) if rank in self.statuses else 0

    def _ranks_in(self, side: Side) -> set[int]:
        return {rank for rank, theirs in self.meetings[side.meeting].items() if theirs.state != MADE}

    # The cause.

    def hang(self) -> Hang | None:
        if not self.waits:
            return None
        return self._mismatch() or self._straggler() or self._cycle() or self._undecided()

    def _mismatch(self) -> Hang | None:
        """Tags may rightly come in another order, so a message counts only if nothing else explains its wait."""
        sides = [side for status in self.statuses.values() for side in status.sides]
        suspects = [side for side in sides if side.kind == "collective" and side.state != MADE]
        if self.awaited <= self.wait_of.keys() | self.exited:
            suspects += [side for wait in self.waits if not wait.is_certain for side in wait.sides]
        meetings = {side.meeting: self.meetings[side.meeting] for side in suspects}.values()
        meeting = next((each for each in meetings if len({side.terms for side in each.values()} - {""}) > 1), None)
        if not meeting:
            return None

        parties = sorted(_ranks_by({rank: side.terms for rank, side in meeting.items()}).values(), key=len)
        if 2 * len(parties[-1]) > len(meeting):
            culprits = sorted(meeting.keys() - set(parties[-1]))
            verdict = f"the calls do not match; {about(culprits, 'differs from the rest')}"
        else:
            culprits = sorted(meeting)
            verdict = "the calls do not match, and neither side has most of the ranks"
        words = {rank: f"{meeting[rank].state} {meeting[rank].words}" for party in parties for rank in party}
        return Hang("mismatch", culprits, [verdict, *indented(_lines(words)), *self._chain(meeting)])

    def _straggler(self) -> Hang | None:
        """Beside a rank that has ended, one that is running is only late. One that is silent may be waiting too."""
        stopped = self.statuses.keys() - self.wait_of.keys() - self.silent
        doings = {}
        for rank in sorted(self.awaited & self.exited or self.awaited & stopped):
            status = self.statuses[rank]
            doings[rank] = f"did not answer the call, and {status.doing}" if status.stack else status.doing
        for wait in self.waits:
            side = wait.sides[0]
            if side.kind == "collective" and not wait.awaited and set(side.peers) - self._ranks_in(side):
                hint = ", as when a GPU fails" if side.is_on_gpu else ""
                for rank in self.awaited & wait.calls.keys():
                    doings[rank] = f"never saw the end of {wait.calls[rank]}, which the others have left{hint}"
            elif self.silent.issuperset(wait.awaited):
                doings |= {rank: self.statuses[rank].doing for rank in wait.awaited}
        if not doings:
            return None
        culprits = sorted(doings)
        lines = [f"the cause is {ranks_text(culprits)}", *indented(_lines(doings)), *self._chain(culprits)]
        return Hang("no_file" if self.silent.issuperset(culprits) else "straggler", culprits, lines)

    def _cycle(self) -> Hang | None:
        firsts = {rank: next(iter(wait.calls)) for rank, wait in self.wait_of.items()}  # one stands for all in a call
        edges = {}
        for wait in self.waits:
            edges[min(wait.calls)] = sorted({firsts[rank] for rank in wait.awaited if rank in firsts})
        path = cycle_in(edges)
        if not path:
            return None
        waits = [self.wait_of[rank] for rank in path]
        on_it = [rank for wait in waits for rank in wait.calls]
        culprits = sorted(rank for rank in on_it if 2 * len(self.wait_of[rank].calls) <= len(on_it))
        arrows = some((f"rank {rank}" for rank in [*path, path[0]]), 8).replace(", ", " -> ")
        lines = [f"a cycle: {arrows}. {CAUSES_OF_A_CYCLE}", *indented(_wait_lines(waits)), *self._chain(on_it)]
        return Hang("cycle", culprits, lines)

    def _undecided(self) -> Hang:
        roots = [wait for wait in self.waits if not any(rank in self.wait_of for rank in wait.awaited)]
        lines = ["; ".join(["its cause cannot be decided", *list(dict.fromkeys(map(_doubt, roots)))[:2]])]
        lines += indented(_wait_lines(roots)) + self._chain(rank for wait in roots for rank in wait.calls)
        return Hang("undecided", [], lines)

    def _chain(self, named: Iterable[int]) -> list[str]:
        """How the rest came to wait: first those that wait for these ranks, then those behind them, and so on."""
        waiting_for = defaultdict(list)
        for wait in self.waits:
            for rank in wait.awaited:
                waiting_for[rank].append(wait)
        lines, front = [], sorted(named)
        seen = set(front)
        while front:
            behind = dict.fromkeys(wait for rank in front for wait in waiting_for[rank])
            waits = [wait for wait in behind if wait.calls.keys() - seen]
            lines += [f"so {line}" for line in _briefly(waits)]
            front = sorted({rank for wait in waits for rank in wait.calls} - seen)
            seen.update(front)
        apart = [wait for wait in self.waits if not wait.calls.keys() & seen]
        return indented(lines + [f"besides, {line}" for line in _briefly(apart)])

    # The report on a live job.

    def report(self, headline: str) -> str:
        who = "no rank is in a" if len(self.statuses) > 1 else "this rank is in no"
        hang = self.hang() or Hang("", [], [f"{who} call that mpar sees"])
        told = "".join(hang.lines)
        named = self.wait_of.keys() | (() if hang.kind == "mismatch" else hang.culprits)
        doings = {rank: status.doing for rank, status in self.statuses.items() if rank not in named}
        lines = [f"\nmpar: {headline}", *hang.lines, *indented(_lines(doings))]  # a progress bar leaves its line open
        for state in (IN_A_THREAD, STARTED):
            words = {}
            for rank, status in self.statuses.items():
                if calls := {side.words: None for side in status.sides if side.state == state}:
                    words[rank] = f"{state} {some(calls, MOST_CALLS)}"
            lines += indented([f"besides, {line}" for line in _lines(words) if line not in told])
        if busy := [rank for rank, status in self.statuses.items() if status.gpu_is_busy]:
            lines.append(f"the GPU has unfinished work on {ranks_text(busy)}")
        return "\n".join(lines + self._stack_lines())

    def _stack_lines(self) -> list[str]:
        """Whole, if there is no call to go by. Else only where ranks part that are at one line of the user's."""
        stacks = _ranks_by({rank: tuple(status.stack) for rank, status in self.statuses.items() if status.stack})
        places = {self.statuses[ranks[0]].doing for ranks in stacks.values()}
        if self.waits and len(places) == len(stacks):
            return []
        parting = len(os.path.commonprefix(list(stacks)))  # noqa: RUF071  (it takes any sequences)
        lines = []
        for stack, ranks in list(stacks.items())[:MOST_LINES]:
            if self.waits:
                title, frames = "where it parts from the others", stack[parting:][:PARTING_FRAMES]
            else:
                title, frames = "innermost last", stack[-MOST_FRAMES:]
            lines += [f"the stack of {ranks_text(ranks)}, {title}:", *(f"  {frame}" for frame in frames)]
        return lines


def _doubt(wait: Wait) -> str:
    if wait.awaited:
        return f"nothing is known of {ranks_text(wait.awaited)}"
    if wait.sides[0].kind == "unseen":
        return "mpar does not see whom a rank waits for in that call"
    stalled = "a GPU or the network" if wait.sides[0].is_on_gpu else "the network"
    return f"every rank has reached its call, so that is slow, or its arguments do not fit, or {stalled} has stalled"


def _wait_lines(waits: Iterable[Wait]) -> list[str]:
    words: dict[int, str] = {}
    for wait in waits:
        whom = f" for {ranks_text(wait.awaited)}" if wait.awaited else ""
        words |= {rank: f"waits{whom} in {call}" for rank, call in wait.calls.items()}
    return _lines(words)


def _briefly(waits: Sequence[Wait]) -> list[str]:
    lines = _wait_lines(waits)
    if len(lines) <= MOST_CALLS:
        return lines
    ranks = sorted(rank for wait in waits for rank in wait.calls)
    awaited = sorted({rank for wait in waits for rank in wait.awaited} - set(ranks))
    whom = f" for {ranks_text(awaited)}" if awaited else ""
    call = next(iter(waits[0].calls.values()))
    return [about(ranks, f"waits{whom} in {call}, or in {len(lines) - 1} other calls")]


def _ranks_by(values: Mapping[int, T]) -> dict[T, list[int]]:
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    return ranks


def _lines(predicates: Mapping[int, str]) -> list[str]:
    """Like ranks share one."""
    return [about(ranks, predicate) for predicate, ranks in _ranks_by(predicates).items()]


def indented(lines: Sequence[str]) -> list[str]:
    if len(lines) > MOST_LINES + 1:
        lines = [*lines[:MOST_LINES], f"and {len(lines) - MOST_LINES} more such lines"]
    return [f"  {line}" for line in lines]


def about(ranks: Collection[int], predicate: str) -> str:
    """`rank 1 is late`, or `ranks 1, 2 are late`."""
    if len(ranks) > 1:
        predicate = re.sub(rf"(^|and )({'|'.join(PLURALS)})\b", lambda m: m[1] + PLURALS[m[2]], predicate, count=1)
    return f"{ranks_text(sorted(ranks))} {predicate}"


def ranks_text(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {some(ranks, 16)}"


def cycle_in(waits_for: Mapping[int, Iterable[int]]) -> list[int]:
    """Ranks of which each waits for the next, and the last for the first; or nothing. The lowest comes first."""
    try:
        TopologicalSorter(waits_for).prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1][:0:-1]  # graphlib lists it backwards, with one rank at both ends
        first = cycle.index(min(cycle))
        return cycle[first:] + cycle[:first]
    return []
