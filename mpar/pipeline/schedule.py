"""A schedule is each stage's list of steps: compute a micro-batch, or exchange messages.

A schedule is defined by its order of computation alone. The exchanges follow from that: play the work on
a common clock, and move each message at the first tick at which both its ends are between two pieces of
work. Then every exchange has its mirror image and all stages meet them in one order, so none can deadlock.

    1F1B, 2 stages      stage 0   f0 | f1 | .  .  | b0 -  f2 | b1 -  f3 | ..
                        stage 1   .  | f0 | b0 -  | f1 b1 -  | f2 b2 -  | ..

`f0` is micro-batch 0's forward, and `b0 -` its backward, which takes two ticks. `|` is an exchange, and `.` is idle.

With `chunks` above 1, stage s holds chunks s, s + stages, .. of the model.
"""

from collections import defaultdict, deque
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from mpar.errors import UsageError


class Compute(NamedTuple):
    backward: bool
    micro: int
    chunk: int  # of the model, from 0 to stages * chunks - 1

    def __str__(self) -> str:
        return f"{'b' if self.backward else 'f'}{self.micro}"

    @property
    def ticks(self) -> int:
        """Backward has two products for each of forward's."""
        return 2 if self.backward else 1

    @property
    def source(self) -> "Compute":
        """The work whose result this needs. Its chunk is outside the model if there is none."""
        return self._replace(chunk=self.chunk + (1 if self.backward else -1))

    @property
    def consumer(self) -> "Compute":
        return self._replace(chunk=self.chunk + (-1 if self.backward else 1))


class Exchange(NamedTuple):
    """Messages that travel as one group. Each is named by the work that will consume it."""

    sends: tuple[Compute, ...]
    recvs: tuple[Compute, ...]


Step: TypeAlias = Compute | Exchange


def compute_order(name: str, stage: int, stages: int, chunks: int, micros: int) -> list[Compute]:
    """A stage's work: some forwards to fill the pipeline, then one forward and one backward in turn, then the rest."""
    forwards, backwards = [], []
    for first in range(0, micros, stages):  # micro-batches go through each chunk in rounds of `stages`
        for turn in range(chunks):
            for micro in range(first, min(first + stages, micros)):
                forwards.append(Compute(False, micro, turn * stages + stage))
                backwards.append(Compute(True, micro, (chunks - 1 - turn) * stages + stage))
    if name == "forward":
        return forwards

    later_stages = stages - 1 - stage
    if name == "gpipe":
        warmup = len(forwards)
    elif name == "1f1b":
        warmup = later_stages
    else:
        warmup = 2 * later_stages + (chunks - 1) * stages
    order = forwards[:warmup]
    steady = forwards[warmup:]
    for forward, backward in zip(steady, backwards, strict=False):
        order += [forward, backward]
    return order + backwards[len(steady) :]


@lru_cache(maxsize=4)
def build_schedule(name: str, stages: int, chunks: int, micros: int) -> list[list[Step]]:
    """Each stage's steps. `name` is "1f1b", "gpipe", "interleaved", or "forward" for evaluation."""
    queues = [deque(compute_order(name, stage, stages, chunks, micros)) for stage in range(stages)]
    steps: list[list[Step]] = [[] for _ in range(stages)]
    all_chunks = range(stages * chunks)
    busy_until, now = [0] * stages, 0
    unsent: list[Compute] = []  # work whose input has been computed, and is still on the stage that computed it
    arrived: set[Compute] = set()
    while any(queues):
        free = {stage for stage in range(stages) if busy_until[stage] <= now}

        # A message moves when both its ends are free.
        sends, recvs = defaultdict(list), defaultdict(list)
        for work in unsent:
            sender, receiver = work.source.chunk % stages, work.chunk % stages
            if sender in free and receiver in free:
                sends[sender].append(work)
                recvs[receiver].append(work)
                arrived.add(work)
        unsent = [work for work in unsent if work not in arrived]

        # Then each free stage starts its next work, if it has that work's input or needs none.
        for stage in sorted(free):
            if sends[stage] or recvs[stage]:
                steps[stage].append(Exchange(tuple(sends[stage]), tuple(recvs[stage])))
            queue = queues[stage]
            if queue and (queue[0] in arrived or queue[0].source.chunk not in all_chunks):
                work = queue.popleft()
                steps[stage].append(work)
                busy_until[stage] = now + work.ticks
                if work.consumer.chunk in all_chunks:
                    unsent.append(work.consumer)

        if max(busy_until) <= now:
            raise UsageError(
                f"the {name} schedule would deadlock with {micros} micro-batches on {stages} stages of "
                f"{chunks} chunks; use a multiple of {stages} micro-batches"
            )
        now += 1
    return steps
