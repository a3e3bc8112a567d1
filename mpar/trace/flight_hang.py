"""Explaining a hang from Flight Recorder's dumps.

A host runs ahead of its GPU, so a rank waits in its oldest unfinished call, whatever it has queued since. That call
waits for each rank that has not reached it. The cause is a rank that is waited for, and that waits for nobody.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from mpar.errors import some
from mpar.launch.hang import CAUSES_OF_A_CYCLE, cycle_in, ranks_text
from mpar.trace.flight_files import Call, Dumps, Group, listed_ranks

MOST_LINES = 5  # of one kind


@dataclass(eq=False)
class Wait:
    """One collective with the ranks that are in it, or one rank's messages."""

    calls: dict[int, Call] = field(default_factory=dict)  # by rank
    awaited: list[int] = field(default_factory=list)
    others_have_left: bool = False

    @property
    def words(self) -> str:
        return _words(next(iter(self.calls.values())))


@dataclass
class Hang:
    kind: str  # mismatch, straggler, no_file, cycle or undecided
    culprits: list[int]
    lines: list[str]


def _words(call: Call) -> str:
    return call.words + (f" at {call.source}" if call.source else "")


def _wait_text(ranks: Collection[int]) -> str:
    return f"{ranks_text(sorted(ranks))} {'waits' if len(ranks) == 1 else 'wait'}"


def _at_most(lines: Sequence[str]) -> list[str]:
    more = len(lines) - MOST_LINES
    return list(lines) if more <= 1 else [*lines[:MOST_LINES], f"  and {more} more such lines"]


class Job:
    def __init__(self, dumps: Dumps) -> None:
        self.dumps, self.positions = dumps, dumps.positions
        listed = {rank for group in dumps.listed_groups for rank in listed_ranks(group.listed)}
        self.ranks = sorted(listed or range(max(dumps.positions | dumps.damaged) + 1))
        self.absent = {rank for rank in self.ranks if rank not in dumps.positions and rank not in dumps.damaged}
        self.callers: dict[Group, list[int]] = defaultdict(list)
        for rank, position in self.positions.items():
            for group in position.called:
                self.callers[group].append(rank)
        self.wait_of = self._waits()
        self.waits = list(dict.fromkeys(self.wait_of.values()))

    def members(self, group: Group) -> Sequence[int]:
        """gloo lists none, so there a group is the ranks that have used it."""
        return listed_ranks(group.listed) or (self.ranks if group in self.dumps.default_groups else self.callers[group])

    def _waits(self) -> dict[int, Wait]:
        fronts = {rank: position.unfinished for rank, position in self.positions.items() if position.unfinished}
        fronts |= self._timed_out_in_gloo(fronts.keys())
        collectives: dict[tuple[Group, int], Wait] = defaultdict(Wait)
        wait_of = {}
        for rank, (call, *_) in fronts.items():
            if call.peer is None and not call.operation.startswith("coalesced"):
                wait_of[rank] = collectives[call.group, call.number]
            else:
                peers = [self._peer(each) for each in fronts[rank] if not self._is_answered(rank, each, fronts)]
                wait_of[rank] = Wait(awaited=sorted({peer for peer in peers if peer is not None}))
            wait_of[rank].calls[rank] = call
        for (group, number), wait in collectives.items():
            others = [rank for rank in self.members(group) if rank not in wait.calls]
            wait.awaited = [rank for rank in others if self._finished(rank, group) < number]
            wait.others_have_left = bool(others) and not wait.awaited
        return wait_of

    def _finished(self, rank: int, group: Group) -> int:
        return self.positions[rank].finished.get(group, 0) if rank in self.positions else 0

    def _timed_out_in_gloo(self, waiting: Collection[int]) -> dict[int, list[Call]]:
        """gloo counts such a call as ended. But it cannot have, if a rank of its group has never made it."""

        @cache
        def slowest(group: Group) -> int:
            known = [self.positions[rank] for rank in self.members(group) if rank in self.positions]
            return min((position.called[group] for position in known if group in position.called), default=0)

        lasts = {rank: each.last for rank, each in self.positions.items() if each.is_gloo and rank not in waiting}
        found = {rank: [call] for rank, call in lasts.items() if call and call.number > slowest(call.group)}
        for rank, (call,) in found.items():
            self.positions[rank].finished[call.group] = call.number - 1
        return found

    def _peer(self, call: Call) -> int | None:
        members = listed_ranks(call.group.listed) or self.ranks
        return None if call.peer is None or call.peer >= len(members) else members[call.peer]

    def _answer(self, rank: int, call: Call, fronts: Sequence[Call]) -> Call | None:
        """The peer's side of a message, among its calls."""
        sides = (each for each in fronts if each.group == call.group and each.operation != call.operation)
        return next((each for each in sides if self._peer(each) == rank), None)

    def _is_answered(self, rank: int, call: Call, fronts: dict[int, list[Call]]) -> bool:
        peer = self._peer(call)
        return peer is not None and self._answer(rank, call, fronts.get(peer, ())) is not None

    # The explanation.

    def hang(self) -> Hang | None:
        if not self.waits:
            return None
        hang = self._mismatch() or self._straggler() or self._cycle() or self._undecided()
        hang.lines += _at_most(list(self._chain(hang.culprits)))
        return hang

    def _disagreements(self) -> Iterator[dict[int, Call]]:
        for wait in self.waits:
            rank, call = next(iter(wait.calls.items()))
            if call.peer is None and len({each.signature for each in wait.calls.values()}) > 1:
                yield wait.calls
            # In a batch, only the order says which messages are each other's.
            peer = self._peer(call)
            if peer in self.positions and len(self.positions[rank].unfinished + self.positions[peer].unfinished) == 2:
                answer = self._answer(rank, call, self.positions[peer].unfinished)
                if answer and answer.operands != call.operands:
                    yield {rank: call, peer: answer}

    def _mismatch(self) -> Hang | None:
        calls = next(self._disagreements(), None)
        if not calls:
            return None
        sides = defaultdict(list)
        for rank, call in sorted(calls.items()):
            sides[call.signature].append(rank)
        most, *others = sorted(sides.values(), key=len, reverse=True)
        has_majority = 2 * len(most) > len(calls)
        culprits = sorted(set(calls) - set(most) if has_majority else calls)
        whose = f"{ranks_text(culprits)} differ{'s' * (len(culprits) == 1)} from the rest"
        lines = [f"  {_wait_text(ranks)} in {_words(calls[ranks[0]])}" for ranks in (*others, most)]
        headline = f"hang: the calls do not match; {whose if has_majority else 'the files cannot say which is meant'}"
        return Hang("mismatch", culprits, [headline, *_at_most(lines)])

    def _straggler(self) -> Hang | None:
        stopped, gone = set(), set()
        for wait in self.waits:
            idle = {rank for rank in wait.awaited if rank in self.positions and self._waits_for_nobody(rank)}
            stopped |= idle
            if self.absent.issuperset(wait.awaited):  # only then is it known that one of these is missed
                gone.update(wait.awaited)
        if not stopped and not gone:
            return None
        by_words = defaultdict(list)
        for rank in sorted(stopped):
            by_words[self._last_deed(rank)].append(rank)
        lines = [f"  {ranks_text(ranks)}: {words}" for words, ranks in by_words.items()]
        if gone:
            lines.append(
                f"  {ranks_text(sorted(gone))}: no file, as when a rank has crashed or its file was not copied"
            )
        culprits = sorted(stopped | gone)
        headline = f"hang: the cause is {ranks_text(culprits)}"
        return Hang("straggler" if stopped else "no_file", culprits, [headline, *_at_most(lines)])

    def _waits_for_nobody(self, rank: int) -> bool:
        return rank not in self.wait_of or self.wait_of[rank].others_have_left

    def _last_deed(self, rank: int) -> str:
        if rank in self.wait_of:
            call = _words(self.wait_of[rank].calls[rank])
            return f"never saw the end of {call}, which the others have left, as when a GPU fails"
        last = self.positions[rank].last
        return f"in no call; its last was {_words(last)}" if last else "in no call, and no earlier one is recorded"

    def _cycle(self) -> Hang | None:
        firsts = {wait: min(wait.calls) for wait in self.waits}
        edges = {
            first: sorted({firsts[self.wait_of[rank]] for rank in wait.awaited if rank in self.wait_of})
            for wait, first in firsts.items()
        }
        path = cycle_in(edges)
        if not path:
            return None
        waits = [self.wait_of[rank] for rank in path[:-1]]
        sizes = Counter({wait: len(wait.calls) for wait in waits})
        largest, size = sizes.most_common(1)[0]
        suspects = [wait for wait in waits if wait is not largest or 2 * size <= sizes.total()]
        lines = [f"  {_wait_text(w.calls)} for {ranks_text(w.awaited)} in {w.words}" for w in waits]
        headline = f"hang: a cycle, {some((f'rank {rank}' for rank in path), 8).replace(', ', ' -> ')}"
        culprits = sorted(rank for wait in suspects for rank in wait.calls)
        return Hang("cycle", culprits, [f"{headline}. {CAUSES_OF_A_CYCLE}", *_at_most(lines)])

    def _undecided(self) -> Hang:
        lines = []
        for wait in self.waits:
            call = next(iter(wait.calls.values()))
            if any(rank in self.wait_of for rank in wait.awaited):
                continue
            if wait.awaited:
                why = f"the file of {ranks_text(wait.awaited)} cannot be read"
            elif wait.others_have_left:
                why = "the others have left it and wait for nothing, so the job may still have been running"
            elif not listed_ranks(call.group.listed) and call.group not in self.dumps.default_groups:
                why = "the files do not list that group's ranks"
            else:
                why = "every rank has reached it, so a GPU or the network has stalled, or the job was still running"
            lines.append(f"  {_wait_text(wait.calls)} in {wait.words}; {why}")
        return Hang("undecided", [], ["hang: the files cannot decide its cause", *_at_most(lines)])

    def _chain(self, culprits: Sequence[int]) -> Iterator[str]:
        """How the rest came to wait: first those that wait for a culprit, then those that wait for them, and so on."""
        waiting_for = defaultdict(list)
        for wait in self.waits:
            for rank in wait.awaited:
                waiting_for[rank].append(wait)
        seen, front = set(culprits), list(culprits)
        while waits := list(dict.fromkeys(w for rank in front for w in waiting_for[rank] if w.calls.keys() - seen)):
            held = {rank for wait in waits for rank in wait.calls} - seen
            awaited = sorted(seen & {rank for wait in waits for rank in wait.awaited})
            others = f", or in {len(waits) - 1} other call{'s' * (len(waits) > 2)}" if len(waits) > 1 else ""
            yield f"  so {_wait_text(held)} for {ranks_text(awaited)} in {waits[0].words}{others}"
            seen, front = seen | held, sorted(held)

    def report(self, hang: Hang | None) -> str:
        lines = list(hang.lines) if hang else [f"no hang: none of {len(self.positions)} ranks has an unfinished call"]
        if not hang and any(position.is_gloo for position in self.positions.values()):
            lines.append("  gloo records no sends or receives, and counts a call that has timed out as finished")
        if absent := sorted(self.absent - set(hang.culprits if hang else ())):
            lines.append(f"  there is no file of {ranks_text(absent)}")
        return "\n".join(lines + _at_most([f"  {words}" for words in self.dumps.damaged.values()]))
