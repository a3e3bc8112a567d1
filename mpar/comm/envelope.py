"""Every call sends a few words ahead of its data, to say what it is. This is the one way in which ranks compare calls.

MPI and NCCL pair calls by order alone. If one rank skips a collective, its next one is taken for that, and the ranks
get each other's unrelated bytes with no error. A message that is too short leaves the rest of its buffer as it was.

A collective's envelope goes to the next rank round the group: if each rank agrees with the one before, all agree.
A message's envelope goes to its receiver. They travel on the host.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mpar.comm.record import Call
from mpar.errors import MparError

ENVELOPE_BYTES = 2048
Terms = Sequence[tuple[str, int]]  # what both ends must say alike, and the other end's position in the group


class Envelope(NamedTuple):
    terms: str
    line: str  # the call in words, for a report

    def sealed(self) -> bytes:
        return f"{self.terms}\n{self.line}".encode(errors="replace")[:ENVELOPE_BYTES]

    @staticmethod
    def opened(buffer: bytearray) -> "Envelope":
        text = buffer.partition(b"\0")[0].decode(errors="replace")
        terms, _, line = text.partition("\n")
        return Envelope(terms, line)


class Envelopes:
    """Those that one call sends and expects, on an mpi4py communicator."""

    def __init__(self, call: Call, comm: Any, tag: int, outgoing: Terms, incoming: Terms) -> None:
        self.call = call
        self.expected = []
        for terms, peer in incoming:
            buffer = bytearray(ENVELOPE_BYTES)
            self.expected.append((comm.Irecv(buffer, peer, tag), buffer, terms, peer))
        self.sent = [comm.Isend(Envelope(terms, call.line).sealed(), peer, tag) for terms, peer in outgoing]

    @staticmethod
    def round_the_group(call: Call, comm: Any, tag: int, terms: str) -> "Envelopes":
        rank, size = call.group.rank, call.group.size
        return Envelopes(call, comm, tag, [(terms, (rank + 1) % size)], [(terms, (rank - 1) % size)])

    def have_arrived(self) -> bool:
        return all(request.Test() for request, *_ in self.expected)

    def agree(self) -> bool:
        """Have they all arrived and left? It is an error if one has other terms than this rank's."""
        for request, buffer, terms, _ in self.expected:
            if not request.Test():
                return False
            if Envelope.opened(buffer).terms != terms:
                raise disagreement(self.call, self._lines())
        return all(request.Test() for request in self.sent)

    def _lines(self) -> dict[int, str]:
        """The calls of the peers that have been heard from. A request that is complete is false."""
        return {peer: Envelope.opened(buffer).line for request, buffer, _, peer in self.expected if not request}


def disagreement(call: Call, others: Mapping[int, str]) -> MparError:
    """`others` has the calls of some other positions in the group."""
    group = call.group
    lines = {group.rank: call.line, **others}
    listing = [f"  rank {group.ranks[position]}: {line}" for position, line in sorted(lines.items())]
    return MparError("\n".join([f"the ranks of group {group.name} disagree about a call:", *listing]))
