"""The bytes that a call puts on the wire, if it goes round a ring as in the textbooks.

A buffer of B bytes on n ranks costs each rank this much, all of it sent to the next rank:

    all-reduce       2 (n - 1) / n x B      a reduce-scatter, and then an all-gather
    reduce-scatter     (n - 1) / n x B
    all-gather         (n - 1) / n x B      where B is the whole, of which a rank gives 1 / n
    broadcast                        B      passed on from the root, so the rank before the root sends nothing
    reduce                           B      passed on towards the root, which sends nothing

A library may choose another algorithm. A message, and each part of an all-to-all, goes straight to its peer.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from mpar.comm.record import Call

FORMULAS = {
    "all_reduce": "2(n-1)/n x buffer",
    "reduce_scatter": "(n-1)/n x buffer",
    "all_gather": "(n-1) x share",
    "broadcast": "buffer, n-1 times",
    "reduce": "buffer, n-1 times",
    "scan": "buffer, n-1 times",
    "gather": "share, n-1 times",
    "scatter": "(n-1)/n x buffer",
    "all_to_all": "all but its own part",
    "exchange": "as sent",
    "barrier": "nothing",
}


def kind_of(op: str) -> str:
    """`all_reduce` for `all_reduce_max`."""
    return next((kind for kind in FORMULAS if op.startswith(kind)), op)


def formula(op: str, ranks: int) -> str:
    text = FORMULAS.get(kind_of(op), "")
    return f"{text}, n={ranks}" if "n-1" in text else text


def ring_factor(op: str, ranks: int) -> float:
    """For a collective without a root: what a rank sends to the next, for each byte that it gives to the call."""
    factors = {
        "all_reduce": 2 * (ranks - 1) / ranks,
        "reduce_scatter": (ranks - 1) / ranks,
        "all_gather": ranks - 1,
    }
    return factors.get(kind_of(op), 0)


def described(call: Call) -> dict[str, Any]:
    """A call as a trace has it. Its root and its peers are world ranks."""
    ranks = call.group.ranks
    fields = {name: getattr(call, name) for name in ("op", "why", "shape", "dtype", "nbytes", "source")}
    fields |= {"group": call.group.name, "ranks": ranks, "root": None if call.root is None else ranks[call.root]}
    for side, transfers in (("sends", call.sends), ("recvs", call.recvs)):
        fields[side] = [transfer._replace(peer=ranks[transfer.peer])._asdict() for transfer in transfers]
    if call.is_watched:
        fields["watched"] = True
    return fields


def wire_sends(rank: int, call: Mapping[str, Any]) -> Counter[int]:
    """The bytes that `rank` sends to each other rank, for a call as `described` gives it."""
    kind, ranks, root, nbytes = kind_of(call["op"]), call["ranks"], call["root"], call["nbytes"]
    following = ranks[(ranks.index(rank) + 1) % len(ranks)]
    sends: Counter[int] = Counter()
    if call["sends"] or call["recvs"]:
        for message in call["sends"]:
            sends[message["peer"]] += message["nbytes"]
    elif kind == "broadcast":
        sends[following] = 0 if following == root else _buffer_bytes(call)
    elif kind == "reduce":
        sends[following] = 0 if rank == root else nbytes
    elif kind == "scan":
        sends[following] = 0 if rank == ranks[-1] else nbytes
    elif kind == "gather":
        sends[root] = nbytes
    elif kind in ("scatter", "all_to_all"):
        sends.update(dict.fromkeys(ranks, nbytes // len(ranks)))
    else:
        sends[following] = round(nbytes * ring_factor(kind, len(ranks)))
    del sends[rank]
    return +sends  # without the zeros


def _buffer_bytes(call: Mapping[str, Any]) -> int:
    """Only a broadcast's root gives bytes to it, but every rank knows the shape. A type's name has its bits."""
    if not call["dtype"]:
        return int(call["nbytes"])
    bits = re.search(r"\d+", call["dtype"])
    return int(math.prod(call["shape"]) * (int(bits[0]) // 8 if bits else 1))
