"""Plays a schedule under NCCL's rules, to prove it free of deadlock and to time it.

There are no tags and no buffering. The messages between two stages move only when both are in an
exchange, and then the two sides must mirror each other, in order. A stage goes on once all its
messages have moved.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mpar.pipeline.schedule import Compute, Exchange, Step


class Deadlock(Exception):
    pass


class Slot(NamedTuple):
    work: Compute
    start: int  # in ticks
    end: int


class Timeline(NamedTuple):
    stages: list[list[Slot]]

    @property
    def length(self) -> int:
        return max(slots[-1].end for slots in self.stages)

    @property
    def bubble(self) -> float:
        """The share of the time that the stages stand idle."""
        busy = sum(slot.end - slot.start for slots in self.stages for slot in slots)
        return 1 - busy / (self.length * len(self.stages))


def simulate(schedule: Sequence[Sequence[Step]]) -> Timeline:
    stages = len(schedule)
    queues = [list(steps)[::-1] for steps in schedule]
    exists = {step for steps in schedule for step in steps if isinstance(step, Compute)}
    clocks, entered = [0] * stages, [0] * stages
    slots: list[list[Slot]] = [[] for _ in range(stages)]
    done: set[Compute] = set()
    arrived: set[Compute] = set()
    unmoved: list[dict[int, Exchange]] = [{} for _ in range(stages)]  # the current exchange, by peer
    active = list(range(stages))
    while active:
        stage = active.pop()
        while not unmoved[stage] and queues[stage]:
            step = queues[stage].pop()
            if isinstance(step, Compute):
                if (step.source in exists and step not in arrived) or (
                    step.backward and step._replace(backward=False) not in done
                ):
                    raise Deadlock(f"stage {stage} reaches {step} without its input")
                slots[stage].append(Slot(step, clocks[stage], clocks[stage] + step.ticks))
                clocks[stage] = slots[stage][-1].end
                done.add(step)
                continue
            if any(work.source not in done for work in step.sends):
                raise Deadlock(f"stage {stage} sends a result that it does not have yet")
            unmoved[stage], entered[stage] = _by_peer(step, stages), clocks[stage]
            for peer, mine in list(unmoved[stage].items()):
                if unmoved[peer].get(stage) == Exchange(mine.recvs, mine.sends):
                    end = max(entered[stage], entered[peer])
                    clocks[stage], clocks[peer] = max(clocks[stage], end), max(clocks[peer], end)
                    arrived.update(mine.sends + mine.recvs)
                    del unmoved[stage][peer], unmoved[peer][stage]
                    active.append(peer)
    stuck = [f"stage {stage} waits for stage {min(peers)}" for stage, peers in enumerate(unmoved) if peers]
    if stuck:
        raise Deadlock("; ".join(stuck))
    return Timeline(slots)


def _by_peer(exchange: Exchange, stages: int) -> dict[int, Exchange]:
    peers = {work.chunk % stages for work in exchange.sends} | {work.source.chunk % stages for work in exchange.recvs}
    return {
        peer: Exchange(
            tuple(work for work in exchange.sends if work.chunk % stages == peer),
            tuple(work for work in exchange.recvs if work.source.chunk % stages == peer),
        )
        for peer in peers
    }
