"""Where each rank of a job stands, by Flight Recorder's dumps. comm/hangs/standstill.py finds the cause from that.

A dump has no reduction and no root, and gloo's may have no sends or receives. The NCCL backend of PyTorch 2.15 and
later records no end of a batch of messages, so a stuck batch cannot be seen, and the report says so.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from mpar.comm.hangs.standstill import Hang, Standstill, indented, ranks_text
from mpar.comm.hangs.status import WAITS, Status
from mpar.comm.record import Side
from mpar.trace.flight_files import Call, Dumps, Group, Position, listed_ranks

NO_FILE = Status("left no file, as when a rank has crashed or its file was not copied", is_silent=True)


def _hides_batches(position: Position) -> bool:
    """Only NCCL's first backend records the end of a batch of messages. The later ones retire it as it is issued."""
    return position.has_messages and position.backend != "nccl"


class Job:
    """The ranks whose dumps these are."""

    def __init__(self, dumps: Dumps) -> None:
        self.dumps, self.positions = dumps, dumps.positions
        listed = {rank for group in dumps.listed_groups for rank in listed_ranks(group.listed)}
        self.ranks = sorted(listed or range(max(dumps.positions | dumps.damaged) + 1))
        self.absent = {rank for rank in self.ranks if rank not in dumps.positions and rank not in dumps.damaged}
        self.callers: dict[Group, list[int]] = defaultdict(list)
        for rank, position in self.positions.items():
            for group in position.called:
                self.callers[group].append(rank)
        self._reopen_timeouts()

    def members(self, group: Group) -> Sequence[int]:
        """gloo lists none, so there a group is the ranks that have used it."""
        return listed_ranks(group.listed) or (self.ranks if group in self.dumps.default_groups else self.callers[group])

    def _reopen_timeouts(self) -> None:
        """gloo counts such a call as ended. But it cannot have, if a rank of its group has never made it."""

        @cache
        def slowest(group: Group) -> int:
            known = [self.positions[rank] for rank in self.members(group) if rank in self.positions]
            return min((position.called[group] for position in known if group in position.called), default=0)

        for position in self.positions.values():
            call = position.last
            has_ended = position.backend == "gloo" and not position.unfinished
            if has_ended and call and call.peer is None and call.number > slowest(call.group):
                position.unfinished, position.finished[call.group] = [call], call.number - 1

    def hang(self) -> Hang | None:
        statuses = {rank: self._status(rank, position) for rank, position in self.positions.items()}
        return Standstill(statuses | dict.fromkeys(self.absent, NO_FILE)).hang()

    def _status(self, rank: int, position: Position) -> Status:
        status = Status("is in no call, with no earlier one recorded")
        if position.last:
            status.doing = f"is in no call; the last was {position.last.words}"
            if position.last.peer is not None and _hides_batches(position):
                status.doing += ", and it may be waiting there, if that was in a batch"
        status.reached = {_name(group): number for group, number in position.finished.items()}
        for call in position.unfinished:
            side = self._side(rank, call, is_alone=len(position.unfinished) == 1)
            status.sides.append(side._replace(words=call.words, state=WAITS, is_on_gpu=position.backend != "gloo"))
            status.reached[side.counter] = side.number
        return status

    def _side(self, rank: int, call: Call, is_alone: bool) -> Side:
        """A dump has no count of a route's messages, so only those that are unfinished count.

        In a batch, only the order says which messages are each other's. So the terms are those of single ones.
        """
        if call.peer is None:
            return Side(_name(call.group), call.number, self.members(call.group), call.terms, "collective")
        peers = (listed_ranks(call.group.listed) or self.ranks)[call.peer :][:1]
        ends = (rank, *peers) if call.operation == "send" else (*peers, rank)
        return Side(f"{_name(call.group)} {ends}", 1, peers, call.terms if is_alone else "", "message")

    def report(self, hang: Hang | None) -> str:
        positions = self.positions.values()
        if hang:
            lines = [f"hang: {hang.lines[0]}", *hang.lines[1:]]
        else:
            headline = "undecided, as a file cannot be read" if self.dumps.damaged else "no hang"
            lines = [f"{headline}: none of {len(self.positions)} ranks has an unfinished call"]
        if not hang or hang.kind == "undecided":
            if any(position.backend == "gloo" and not position.has_messages for position in positions):
                lines.append("  gloo may record no messages and no group's ranks, and counts a timeout as a call's end")
            if any(map(_hides_batches, positions)):
                lines.append("  this backend records no end of a batch of messages, so a stuck batch cannot be seen")
        if absent := sorted(self.absent - set(hang.culprits if hang else ())):
            lines.append(f"  there is no file of {ranks_text(absent)}")
        return "\n".join(lines + indented(list(self.dumps.damaged.values())))


@cache
def _name(group: Group) -> str:
    """A short one. The list of its ranks may be long."""
    return f"{group.name} {hash(group.listed)}"
