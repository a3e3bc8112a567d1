"""The words of a hang report: who waits in which call, for whom, and why that cannot end."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from mpar.errors import some

# What a rank tells the one that writes the report. A rank in a call gives its "call", "source" and "needs", and any
# other says what it is doing "outside". Both give their "counters" of calls, and whether their "gpu_is_busy".
Status: TypeAlias = dict[str, Any]
CAUSES_OF_A_CYCLE = (
    "One of them skipped a call, or they call their groups in different orders, "
    "or they all send first or all receive first"
)


def explain(headline: str, statuses: Mapping[int, Status], asked: Iterable[int]) -> str:
    """`statuses` has an entry for each of the ranks `asked` that answered."""
    silent = [rank for rank in asked if rank not in statuses]
    waits_for = {rank: _awaited(status, statuses) for rank, status in statuses.items() if "call" in status}
    waiting, outside = defaultdict(list), defaultdict(list)
    for rank, status in sorted(statuses.items()):
        if rank in waits_for:
            waiting[status["call"], status["source"], tuple(waits_for[rank])].append(rank)
        else:
            outside[status["outside"]].append(rank)

    lines = [headline]
    for (call, source, awaited), ranks in waiting.items():
        verb = "waits" if len(ranks) == 1 else "wait"
        whom = f" for {ranks_text(list(awaited))}" if awaited else ""
        lines.append(f"  {ranks_text(ranks)} {verb}{whom} in {call} at {source}")
    for doing, ranks in outside.items():
        absence = "did not answer the call, and " if waiting else ""
        lines.append(f"  {ranks_text(ranks)} {absence}{'is' if len(ranks) == 1 else 'are'} {doing}")
    busy = [rank for rank, status in sorted(statuses.items()) if status.get("gpu_is_busy")]
    if busy:
        lines.append(f"the GPU has unfinished work on {ranks_text(busy)}")
    if silent:
        lines.append(f"{ranks_text(silent)} did not answer: stopped, gone, or stuck in a library that holds the GIL")
    elif cycle := cycle_in(waits_for):
        path = " -> ".join(f"rank {rank}" for rank in cycle)
        lines.append(f"cycle: {path}. {CAUSES_OF_A_CYCLE}")
    elif not outside and not any(waits_for.values()):
        lines.append("every rank has reached its call, so a GPU or the network has stalled, or the calls do not match")
    return "\n".join(lines)


def _awaited(status: Status, statuses: Mapping[int, Status]) -> list[int]:
    """The ranks that have not started their side of this rank's call."""
    late = set()
    for peer, counter, value in status["needs"]:
        counters = statuses.get(peer, {}).get("counters", {})
        if counters.get(counter, 0) < value:
            late.add(peer)
    return sorted(late)


def ranks_text(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {some(ranks, 16)}"


def cycle_in(waits_for: Mapping[int, list[int]]) -> list[int]:
    """A closed path of waiting ranks, or nothing."""
    stuck = set(waits_for)
    while free := {rank for rank in stuck if not stuck.intersection(waits_for[rank])}:
        stuck -= free
    path = sorted(stuck)[:1]
    while path and path[-1] not in path[:-1]:
        path.append(min(stuck.intersection(waits_for[path[-1]])))
    return path[path.index(path[-1]) :] if path else []
