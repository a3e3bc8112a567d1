"""The words of a hang report: who waits in which call, for whom, and why that cannot end."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

from mpar.comm.record import EVERY_MEMBER, Call
from mpar.errors import some

Status: TypeAlias = dict[str, Any]


def status_of(call: Call, counters: Mapping[str, int]) -> Status:
    """What a waiting rank tells the rank that writes the report."""
    needs = [
        (peer, counter, value)
        for rank, counter, value in call.needs
        for peer in (call.group.ranks if rank == EVERY_MEMBER else [rank])
    ]
    return {"call": str(call), "source": call.source, "needs": needs, "counters": dict(counters)}


def explain(statuses: Mapping[int, Status], size: int, seconds: float) -> str:
    """`statuses` has an entry for each rank that answered."""
    silent = [rank for rank in range(size) if rank not in statuses]
    waits_for = {
        rank: sorted({p for p, key, n in status["needs"] if p in silent or statuses[p]["counters"].get(key, 0) < n})
        for rank, status in statuses.items()
    }
    alike = defaultdict(list)
    for rank, status in sorted(statuses.items()):
        alike[status["call"], status["source"], tuple(waits_for[rank])].append(rank)
    lines = [f"hang: a call has waited for more than {seconds:g} s (--hang_timeout)"]
    for (call, source, awaited), ranks in alike.items():
        verb = "waits" if len(ranks) == 1 else "wait"
        whom = f" for {_ranks(list(awaited))}" if awaited else ""
        lines.append(f"  {_ranks(ranks)} {verb}{whom} in {call} at {source}")
    if silent:
        lines.append(f"{_ranks(silent)} did not answer: stopped, stuck outside any call, or slower than the timeout")
    elif cycle := _cycle(waits_for):
        path = " -> ".join(f"rank {rank}" for rank in cycle)
        lines.append(f"cycle: {path}. One of them skipped a call, or they call their groups in different orders")
    else:
        lines.append("every rank has reached its call, so the calls do not match; --check compares them")
    return "\n".join(lines)


def _ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {some(ranks, 16)}"


def _cycle(waits_for: Mapping[int, list[int]]) -> list[int]:
    """A closed path of waiting ranks, or nothing."""
    stuck = set(waits_for)
    while free := {rank for rank in stuck if not stuck.intersection(waits_for[rank])}:
        stuck -= free
    path = sorted(stuck)[:1]
    while path and path[-1] not in path[:-1]:
        path.append(min(stuck.intersection(waits_for[path[-1]])))
    return path[path.index(path[-1]) :] if path else []
