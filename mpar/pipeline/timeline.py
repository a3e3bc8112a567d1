"""Playing a schedule with messages that take no time: when each piece of work runs, or why it never can."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mpar.pipeline.work import Compute, Message, Order, ticks


class Slot(NamedTuple):
    work: Compute
    start: float
    end: float


class Timeline(NamedTuple):
    stages: list[list[Slot]]

    @property
    def length(self) -> float:
        return max(slots[-1].end for slots in self.stages)

    @property
    def idle(self) -> list[float]:
        """For each stage, the step's length less its own work."""
        length = self.length
        return [length - sum(slot.end - slot.start for slot in slots) for slots in self.stages]

    @property
    def bubble(self) -> float:
        """The share of the time that the stages stand idle."""
        return sum(self.idle) / (self.length * len(self.stages) or 1)


def play(orders: Sequence[Order], placement: Sequence[int], cost: Callable[[Compute], float] = ticks) -> Timeline:
    """Work starts once its stage is free and its input is ready. In a deadlock, the timeline ends short."""
    chunks = len(placement)
    slots: list[list[Slot]] = [[] for _ in orders]
    ready: dict[Message, float] = {}
    to_try = set(range(len(orders)))
    while to_try:
        stage = to_try.pop()
        done, order = slots[stage], orders[stage]
        while len(done) < len(order):
            work = order[len(done)]
            start = done[-1].end if done else 0
            if needed := work.takes(chunks):
                if needed not in ready:
                    break
                start = max(start, ready.pop(needed))
            done.append(Slot(work, start, start + cost(work)))
            if result := work.gives(chunks):
                ready[result] = done[-1].end
                to_try.add(placement[result.chunk])
    return Timeline(slots)
