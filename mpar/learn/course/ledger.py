"""What a function has sent, beside what the reference's sent. Bytes are wire bytes, as in comm/wire.py."""

from collections import Counter

from mpar.comm.record import Call
from mpar.comm.wire import described, wire_sends

PICKLE = 50  # numbers' worth of bytes round what a lower-case method sends, for each rank that it goes to
FEW_NUMBERS = 32  # which any answer may add, such as padding
MOST_LISTED = 6  # calls


def wire_bytes(call: Call) -> int:
    return wire_sends(call.group.ranks[call.group.rank], described(call)).total()


def is_pickled(call: Call) -> bool:
    return call.why.partition(",")[0].islower()


def _numbers(calls: list[Call], right: list[Call]) -> int:
    """An answer may sum in float64, so it is charged by the number and not by the byte.

    A pickle does not show its type. It gets the benefit of the doubt where the reference makes an all-reduce too.
    """
    total = 0
    for call in calls:
        is_wide = "float64" in str(call) or (is_pickled(call) and call.op == right[-1].op == "all_reduce")
        total += wire_bytes(call) // (8 if is_wide else 4)
    return total


def overspending(calls: list[Call], right: list[Call], spare: float) -> str:
    """What is wrong with `calls`, where the reference has made the calls `right`. Nothing, if they are as good."""
    if right and not calls:
        return "calls no communicator, though it needs what other ranks have"
    padding = FEW_NUMBERS + sum(PICKLE * call.group.size for call in calls if is_pickled(call))
    is_a_ring = all(call.op == "exchange" for call in right)  # or a pipeline

    if calls and not right:
        fault = "has nothing to send, so this is needless:"
    elif is_a_ring and not all(_is_with_a_neighbour(call, right) for call in calls):
        fault = "may only send to the ranks beside this one, and receive from them:"
    elif len(calls) > len(right) * (4 if is_a_ring else 1):  # a Sendrecv may be two calls, and a ring may go both ways
        fault = f"makes {len(calls)} calls, where {len(right)} would do:"
    elif (sent := _numbers(calls, right)) > spare * (needed := _numbers(right, right)) + padding:
        fault = f"sends {sent:,} numbers, where {needed:,} would do:"
    else:
        return ""
    beyond = Counter(map(str, calls)) - Counter(map(str, right))  # so that the list leaves out what is right
    lines = Counter(call.line for call in calls if str(call) in beyond)
    return fault + "".join(f"\n  {count} x {line}" for line, count in lines.most_common(MOST_LISTED))


def _is_with_a_neighbour(call: Call, right: list[Call]) -> bool:
    """The neighbours are those that the reference talks to. A pipeline's two ends are none."""
    neighbours = {each.group.ranks[message.peer] for each in right for message in each.sends + each.recvs}
    peers = {call.group.ranks[message.peer] for message in call.sends if message.peer != call.group.rank}
    return call.op == "exchange" and peers <= neighbours
