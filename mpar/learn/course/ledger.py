"""What each function of the course has sent, beside what it may send. Bytes are wire bytes, as in comm/wire.py."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

from mpar.comm.record import Call, Watcher
from mpar.comm.wire import described, ring_factor, wire_sends
from mpar.learn.course.package import replace

FLOAT = 4  # bytes
ONE_NUMBER = 128  # bytes for an all-reduce of a pickled float
ONE_ENTRY = 200  # bytes for a piece's entry in a checkpoint's index, as a pickle
PICKLE = 200  # bytes round an array, for each rank that it goes to
MOST_LISTED = 6  # calls


class Allowance(NamedTuple):
    calls: int = 0
    wire_bytes: float = 0
    only_messages: bool = False


@dataclass
class Sizes:
    """Of the layout that is being tried. The trial fills them in."""

    grid: Any = None
    tokens: int = 0  # of a micro-batch
    hidden: int = 0
    micro_batches: int = 0
    tensors: int = 0  # of a checkpoint
    checkpoint_bytes: int = 0
    index_bytes: int = 0


def nothing(*_: Any, **__: Any) -> Allowance:
    return Allowance()


def one_number(*_: Any, **__: Any) -> Allowance:
    return Allowance(1, ONE_NUMBER)


def one_activation(sizes: Sizes, *_: Any, **__: Any) -> Allowance:
    return Allowance(1, ring_factor("all_reduce", sizes.grid.tp.size) * sizes.tokens * sizes.hidden * FLOAT)


def three_numbers_a_token(sizes: Sizes, *_: Any, **__: Any) -> Allowance:
    return Allowance(3, ring_factor("all_reduce", sizes.grid.tp.size) * sizes.tokens * 3 * FLOAT)


def half_an_all_reduce(sizes: Sizes, optimizer: Any, *_: Any, **__: Any) -> Allowance:
    return Allowance(1, ring_factor("reduce_scatter", sizes.grid.dp.size) * optimizer.data.size * FLOAT)


def passes_of_a_unit(count: int, sizes: Sizes, unit: Any, *_: Any, **__: Any) -> Allowance:
    return Allowance(count, count * ring_factor("reduce_scatter", sizes.grid.dp.size) * unit.padded_size * FLOAT)


def between_stages(sizes: Sizes, *_: Any, **__: Any) -> Allowance:
    pp = sizes.grid.pp
    sends = sizes.micro_batches * ((pp.rank > 0) + (pp.rank < pp.size - 1))
    return Allowance(2 * sends, sends * sizes.tokens * sizes.hidden * FLOAT, only_messages=True)


def entries_alone(sizes: Sizes, grid: Any, optimizer: Any, *_: Any, **__: Any) -> Allowance:
    pieces = len(optimizer.state()) * (len(optimizer.places) + 4)  # a stretch's two ends may make more
    return Allowance(3, pieces * ONE_ENTRY)


def a_load(sizes: Sizes, grid: Any, optimizer: Any, *_: Any, **__: Any) -> Allowance:
    """A padded all-gather may have a whole tensor's room for each rank."""
    buffers = len(optimizer.state())
    gathered = ring_factor("all_gather", grid.replica.size) * sizes.checkpoint_bytes
    broadcast = buffers * optimizer.data.size * FLOAT if grid.dp.size > 1 else 0
    return Allowance(3 + sizes.tensors + buffers, gathered + broadcast + 2 * sizes.index_bytes)


def round_a_ring(sizes: Sizes, comm: Any, x: Any) -> Allowance:
    shares = 2 * (comm.size - 1)
    return Allowance(2 * shares, shares * math.ceil(x.size / comm.size) * FLOAT, only_messages=True)


def keys_and_values(gradients_too: bool, sizes: Sizes, ring: Any, q: Any, k: Any, *_: Any) -> Allowance:
    arrays = 2 * (ring.size - 1) + (2 * ring.size if gradients_too else 0)
    return Allowance(2 * arrays, arrays * k.nbytes, only_messages=True)


# By module and function. A formula takes the sizes, and then the function's own arguments.
ALLOWANCES: dict[str, dict[str, Any]] = {
    "layers": {
        "ColumnParallelLinear.forward": nothing,
        "ColumnParallelLinear.backward": one_activation,
        "RowParallelLinear.forward": one_activation,
        "RowParallelLinear.backward": nothing,
        "VocabParallelEmbedding.forward": one_activation,
        "VocabParallelEmbedding.backward": nothing,
        "VocabParallelCrossEntropy.forward": three_numbers_a_token,
        "VocabParallelCrossEntropy.backward": nothing,
    },
    "pipeline": {"one_forward_one_backward": between_stages},
    "zero": {
        "ZeroAdamW.__init__": nothing,
        "ZeroAdamW.reduce": half_an_all_reduce,
        "ZeroAdamW.grad_norm": one_number,
        "ZeroAdamW.update": half_an_all_reduce,
    },
    "checkpoint": {"save": entries_alone, "read_file": nothing},
    "reshard": {"load": a_load},
    "__main__": {"train_step": one_number},
    "ring_all_reduce": {"all_reduce": round_a_ring},
    "ring_attention": {
        "ring_forward": partial(keys_and_values, False),
        "ring_backward": partial(keys_and_values, True),
    },
    "zero3": {"Sharded.forward": partial(passes_of_a_unit, 1), "Sharded.backward": partial(passes_of_a_unit, 2)},
}


class Ledger(Watcher):
    """A call is booked to the innermost of those functions that is running. `find` is told of any that overspends."""

    def __init__(self, find: Callable[[str, str], None]) -> None:
        self.find = find
        self.sizes = Sizes()
        self.uses: Counter[str] = Counter()  # of each function
        self._running: list[list[Call]] = []

    def call_started(self, call: Call) -> None:
        if self._running and call.group.size > 1:
            self._running[-1].append(call)

    def keep_books_on(self, name: str, module: ModuleType) -> None:
        for function, formula in ALLOWANCES.get(name, {}).items():
            replace(module, function, partial(self._booked, function, formula))

    def _booked(self, name: str, formula: Callable[..., Allowance], function: Any) -> Any:
        @wraps(function)
        def booked(*args: Any, **kwargs: Any) -> Any:
            self.uses[name] += 1
            self._running.append([])
            try:
                result = function(*args, **kwargs)
            finally:
                calls = self._running.pop()
            if calls and (fault := _fault(calls, formula(self.sizes, *args, **kwargs))):
                self.find("messages", f"{name} {fault}")
            return result

        return booked


def _slack(call: Call) -> int:
    """A call's bytes are rounded, and mpi4py's lower-case methods wrap an array in a pickle."""
    return PICKLE * call.group.size if call.why.partition(",")[0].islower() else 1


def _fault(calls: list[Call], allowance: Allowance) -> str:
    sent = sum(wire_sends(call.group.ranks[call.group.rank], described(call)).total() for call in calls)
    collectives = [call for call in calls if call.op != "exchange"]
    if not allowance.calls:
        fault = "has nothing to send, so this is needless:"
    elif barriers := [call for call in calls if call.why == "Barrier"]:
        fault, calls = "needs no barrier, since each call already waits for what it needs:", barriers
    elif allowance.only_messages and collectives:
        fault, calls = "may only send and receive, but it calls a collective:", collectives
    elif len(calls) > allowance.calls:
        fault = f"needs {allowance.calls} call(s), but it makes {len(calls)}, so some of this is needless:"
    elif sent > allowance.wire_bytes + sum(map(_slack, calls)):
        fault = f"needs {allowance.wire_bytes:,.0f} bytes on the wire, but it sends {sent:,}:"
    else:
        return ""
    by_source = {call.source: call for call in reversed(calls)}
    counts = Counter(call.source for call in calls)
    lines = [by_source[source].line + (f", {n} times" if n > 1 else "") for source, n in counts.items()]
    return "\n  ".join([fault, *lines[:MOST_LISTED]])
