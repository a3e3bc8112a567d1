"""A schedule is each stage's list of steps: compute a micro-batch, or exchange messages.

A schedule is defined by its order of computation alone. The exchanges follow from that: play the work on
a common clock, and move each message at the first tick at which both its ends are between two pieces of
work. Then every exchange has its mirror image and all stages meet them in one order, so none can deadlock.

    1F1B, 2 stages      stage 0   f0 | f1 .  .  | b0 -- f2 | b1 -- f3 | ..
                        stage 1   .  | f0 b0 -- | f1 b1 -- | f2 b2 -- | ..

With `chunks` above 1, stage s holds parts s, s + stages, .. of the model.
"""

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from mpar.errors import UsageError


class Compute(NamedTuple):
    backward: bool
    micro: int
    part: int  # of the model, from 0 to stages * chunks - 1

    def __str__(self) -> str:
        return f"{'b' if self.backward else 'f'}{self.micro}"

    @property
    def ticks(self) -> int:
        """Backward has two products for each of forward's."""
        return 2 if self.backward else 1

    @property
    def source(self) -> "Compute":
        """The work whose result this needs. Its part is outside the model if there is none."""
        return self._replace(part=self.part + (1 if self.backward else -1))

    @property
    def consumer(self) -> "Compute":
        return self._replace(part=self.part + (-1 if self.backward else 1))


class Exchange(NamedTuple):
    """Messages that travel as one group. Each is named by the work that will consume it."""

    sends: tuple[Compute, ...]
    recvs: tuple[Compute, ...]


Step: TypeAlias = Compute | Exchange


def compute_order(name: str, stage: int, stages: int, chunks: int, micros: int) -> list[Compute]:
    """Some forwards to fill the pipeline, then one forward and one backward in turn, then the rest."""
    rounds = [range(first, min(first + stages, micros)) for first in range(0, micros, stages)]
    visits = [(micro, chunk) for members in rounds for chunk in range(chunks) for micro in members]
    forwards = [Compute(False, micro, chunk * stages + stage) for micro, chunk in visits]
    backwards = [Compute(True, micro, (chunks - 1 - chunk) * stages + stage) for micro, chunk in visits]
    if name == "forward":
        return forwards
    later = stages - 1 - stage
    warmup = {"gpipe": len(visits), "1f1b": later, "interleaved": 2 * later + (chunks - 1) * stages}[name]
    steady = max(len(visits) - warmup, 0)
    pairs = zip(forwards[warmup:], backwards, strict=False)
    return forwards[:warmup] + [work for pair in pairs for work in pair] + backwards[steady:]


def build_schedule(name: str, stages: int, chunks: int, micros: int) -> list[list[Step]]:
    """`name` is "1f1b", "gpipe", "interleaved", or "forward" for evaluation."""
    queues = [compute_order(name, stage, stages, chunks, micros)[::-1] for stage in range(stages)]
    steps: list[list[Step]] = [[] for _ in range(stages)]
    parts, busy_until, now = range(stages * chunks), [0] * stages, 0
    unsent: list[Compute] = []
    arrived: set[Compute] = set()
    while any(queues):
        free = {stage for stage in range(stages) if busy_until[stage] <= now}
        sends, recvs = defaultdict(list), defaultdict(list)
        for work in unsent:
            if {work.source.part % stages, work.part % stages} <= free:
                sends[work.source.part % stages].append(work)
                recvs[work.part % stages].append(work)
                arrived.add(work)
        unsent = [work for work in unsent if work not in arrived]
        for stage in sorted(free):
            if sends[stage] or recvs[stage]:
                steps[stage].append(Exchange(tuple(sends[stage]), tuple(recvs[stage])))
            if queues[stage] and (queues[stage][-1] in arrived or queues[stage][-1].source.part not in parts):
                steps[stage].append(work := queues[stage].pop())
                busy_until[stage] = now + work.ticks
                if work.consumer.part in parts:
                    unsent.append(work.consumer)
        if max(busy_until) <= now:
            raise UsageError(
                f"the {name} schedule would deadlock with {micros} micro-batches on {stages} stages of "
                f"{chunks} chunks; use a multiple of {stages} micro-batches"
            )
        now += 1
    return steps
