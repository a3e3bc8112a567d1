"""Every call sends a few words ahead of its data, to say what it is. This is the one way in which ranks compare calls.

MPI and NCCL pair calls by order alone. If one rank skips a collective, its next one is taken for that, and the ranks
get each other's unrelated bytes with no error. A message that is too short leaves the rest of its buffer as it was.

The envelopes that belong together meet in one place, and are compared when the last of them has come:

    a collective's      on the next rank round the group: if each agrees with the one before, all agree
      under --check     on every rank, so that the report lists them all
    a message's         on its receiver, where they pair as the messages do, by order and by tag
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn

from mpar.comm.post import Post
from mpar.comm.record import ANY_TAG, Call, Transfer
from mpar.errors import MparError
from mpar.terminal import say

MOST_UNPAIRED = 4096  # on one route


@dataclass(eq=False)
class Envelope:
    """One rank's account of a call."""

    place: str  # a collective and its number, or a route
    parties: int  # the envelopes that are to meet there
    tag: int | None
    terms: str
    rank: int
    group: str
    line: str  # the call in words, for a report
    has_met: bool = False

    def pairs_with(self, other: "Envelope") -> bool:
        return self.rank != other.rank and (self.tag == other.tag or ANY_TAG in (self.tag, other.tag))


def _raise(error: MparError) -> NoReturn:
    raise error


class Checker:
    """One rank's envelopes. A disagreement is given to `fail`."""

    def __init__(self, post: Post, is_strict: bool = False, fail: Callable[[MparError], NoReturn] = _raise) -> None:
        self.post, self.is_strict, self.fail = post, is_strict, fail
        self.pairs_tags = True  # until a message has been sent or taken out of mpar's sight
        self._unpaired: dict[str, list[Envelope]] = defaultdict(list)
        self._lock = threading.RLock()

    def announce(self, call: Call) -> None:
        """Before anything of the call is sent. A watched program's messages are compared only under --check."""
        if call.is_watched and not (call.is_collective or self.is_strict):
            return
        own = []
        with self._lock:
            if call.is_watched:  # mpar's own calls collect while they wait
                self.collect()
            for envelope, ranks in self._envelopes(call):
                self._deliver(envelope, ranks)
                if envelope.tag is None and self.post.rank in ranks:  # a tagged message may have no envelope
                    own.append(envelope)
        call.envelopes = own

    def have_met(self, call: Call) -> bool:
        self.collect()
        return all(envelope.has_met for envelope in call.envelopes)

    def collect(self) -> None:
        with self._lock:
            while fields := self.post.receive():
                self._meet(Envelope(**fields))

    def lose_track(self, cause: str) -> None:
        """From now on, a message with a tag could pair with another's envelope."""
        if self.pairs_tags:
            self.pairs_tags = False
            say(f"mpar: rank {self.post.rank}: after {cause}, the check no longer compares the types of its messages")

    def _envelopes(self, call: Call) -> Iterator[tuple[Envelope, Sequence[int]]]:
        """Each with the ranks where it has to be."""
        group, me, line = call.group, call.group.rank, call.line

        def envelope(place: str, parties: int, transfer: Transfer | None = None) -> Envelope:
            tag = transfer.tag if transfer else None
            return Envelope(place, parties, tag, call.terms(self.is_strict, transfer), self.post.rank, group.name, line)

        if call.is_collective and group.size > 1:
            ranks = group.ranks if self.is_strict else (self.post.rank, group.ranks[(me + 1) % group.size])
            yield envelope(str(call.sides[0].meeting), len(ranks)), ranks
        for sent in call.sends:
            if sent.peer != me:
                yield envelope(group.route(me, sent.peer), 2, sent), [group.ranks[sent.peer]]
        for received in call.recvs:
            if received.peer != me:
                yield envelope(group.route(received.peer, me), 2, received), [self.post.rank]

    def _deliver(self, envelope: Envelope, ranks: Sequence[int]) -> None:
        for rank in ranks:
            if rank != self.post.rank and (envelope.tag is None or self.pairs_tags):
                self.post.send(rank, vars(envelope))
        if self.post.rank in ranks:
            self._meet(envelope)

    def _meet(self, envelope: Envelope) -> None:
        if envelope.tag is not None and not self.pairs_tags:
            return
        unpaired = self._unpaired[envelope.place]
        others = list(islice(filter(envelope.pairs_with, unpaired), envelope.parties - 1))
        unpaired.append(envelope)
        if len(others) < envelope.parties - 1:
            if envelope.tag is not None and len(unpaired) > MOST_UNPAIRED:
                self.lose_track(f"{MOST_UNPAIRED} messages whose other end it has not seen")
            return
        for each in (envelope, *others):
            each.has_met = True
            unpaired.remove(each)
        if not unpaired:
            del self._unpaired[envelope.place]
        self._compare([envelope, *others])

    def _compare(self, envelopes: Sequence[Envelope]) -> None:
        if len({envelope.terms for envelope in envelopes} - {""}) > 1:
            lines = [f"  rank {each.rank}: {each.line}" for each in sorted(envelopes, key=lambda each: each.rank)]
            self.fail(MparError("\n".join([f"the ranks of group {envelopes[0].group} disagree about a call:", *lines])))
