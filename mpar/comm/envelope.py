"""Every call sends a few words ahead of its data, to say what it is.

MPI and NCCL pair calls by order alone. If one rank skips a collective, its next one is taken for that, and the ranks
get each other's unrelated bytes with no error. A message that is too short leaves the rest of its buffer as it was.

A collective's envelope goes to the next rank round the group: if each rank agrees with the one before, all agree.
A message's envelope goes to its receiver. They travel on the host.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from mpar.comm.record import Call
from mpar.errors import MparError

ENVELOPE_BYTES = 512


def disagreement(call: Call, lines: Mapping[int, str]) -> MparError:
    """`lines` has the calls of some positions in the group."""
    ranks = call.group.ranks
    listing = [f"  rank {ranks[position]}: {line}" for position, line in sorted(lines.items())]
    return MparError("\n".join([f"the ranks of group {call.group.name} disagree about a call:", *listing]))


class Envelopes:
    """Those of one call. `outgoing` and `incoming` list (the terms that both ends must share, the peer's position)."""

    def __init__(
        self, call: Call, comm: Any, tag: int, outgoing: Sequence[tuple[str, int]], incoming: Sequence[tuple[str, int]]
    ) -> None:
        self.call, self.line = call, f"{call} at {call.source}"
        self.receives, self.sends = [], []
        for terms, peer in incoming:
            buffer = bytearray(ENVELOPE_BYTES)
            self.receives.append((comm.Irecv(buffer, peer, tag), terms, peer, buffer))
        for terms, peer in outgoing:
            text = f"{terms}\n{self.line}".encode(errors="replace")
            self.sends.append(comm.Isend(text[:ENVELOPE_BYTES], peer, tag))

    def agree(self) -> bool:
        """Have they all arrived? It is an error if one has other terms than this rank's."""
        while self.receives:
            request, terms, peer, buffer = self.receives[0]
            if not request.Test():
                return False
            their_terms, _, their_line = buffer.rstrip(b"\0").decode(errors="replace").partition("\n")
            if their_terms != terms:
                raise disagreement(self.call, {self.call.group.rank: self.line, peer: their_line})
            del self.receives[0]
        return all(request.Test() for request in self.sends)
