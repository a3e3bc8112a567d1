"""Where a schedule's messages go among its work.

Play the work on a common clock, and move each message at the first tick at which both its ends are between two pieces
of work. Then every exchange has its mirror image, and all stages meet them in one order. So none can deadlock, even
under NCCL, which has no tags and no buffering. `|` is an exchange:

    1F1B      stage 0   F0 | F1 | .  .  | B0 -  F2 | B1 -  F3 | ..
              stage 1   .  | F0 | B0 -  | F1 B1 -  | F2 B2 -  | ..
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from mpar.pipeline.work import Compute, Message, Order, ticks


class Exchange(NamedTuple):
    """Messages that travel as one group."""

    sends: tuple[Message, ...]
    recvs: tuple[Message, ...]


Action: TypeAlias = Compute | Exchange


def with_exchanges(orders: Sequence[Order], placement: Sequence[int]) -> list[list[Action]]:
    """Each stage's actions, for orders that the checker has accepted."""
    stages, chunks = range(len(orders)), len(placement)
    queues = [deque(order) for order in orders]
    actions: list[list[Action]] = [[] for _ in stages]
    busy_until, now = [0] * len(orders), 0
    unsent: list[Message] = []
    arrived: set[Message] = set()
    while any(queues):
        free = {stage for stage in stages if busy_until[stage] <= now}

        # A message moves when both its ends are free. One between two chunks of a stage has nowhere to go.
        sends, recvs = defaultdict(list), defaultdict(list)
        for message in unsent:
            sender, receiver = placement[message.source], placement[message.chunk]
            if sender in free and receiver in free:
                arrived.add(message)
                if sender != receiver:
                    sends[sender].append(message)
                    recvs[receiver].append(message)
        unsent = [message for message in unsent if message not in arrived]

        # Then each free stage starts its next work, if it has that work's input or needs none.
        for stage in sorted(free):
            if sends[stage] or recvs[stage]:
                actions[stage].append(Exchange(tuple(sends[stage]), tuple(recvs[stage])))
            if not queues[stage]:
                continue
            needed = queues[stage][0].takes(chunks)
            if needed is None or needed in arrived:
                work = queues[stage].popleft()
                actions[stage].append(work)
                busy_until[stage] = now + ticks(work)
                if result := work.gives(chunks):
                    unsent.append(result)

        assert max(busy_until) > now, "a schedule that deadlocks was not checked"
        now += 1
    return actions
