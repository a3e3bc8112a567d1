"""A trial runs twice on the same inputs: with the reference, and then with the student's answer.

It shows the bench whatever matters. The first run keeps that, and the second is compared with it. So a trial has no
formula of its own, and no table of what may be sent.
"""

import gc
import pickle
import re
import tracemalloc
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.record import Call, Watcher
from mpar.comm.watched.communicators import Communicators
from mpar.learn.course.exercises import Exercise
from mpar.learn.course.ledger import overspending

SPARE_BYTES = 4096  # for small tables of an answer's own


class Bench(Watcher):
    """What a trial works with, on one rank."""

    reference: Any  # the package with no answer in it
    grid: Any
    other_grid: Any  # another layout of the same ranks

    def __init__(self, exercise: Exercise, out: Path, watchdog: Any) -> None:
        self.exercise = exercise
        self.out = out
        self.watchdog = watchdog
        self.found: dict[str, str] = {}  # the first fault of each kind
        self.calls: list[Call] = []
        self.requests: list[Any] = []  # of nonblocking calls. Each is true until it has been waited for.
        self.kept: deque[Any] = deque()  # from the reference's run
        self.runs = 0

    def leave_nothing_to_luck(self) -> None:
        """Two faults often give the right numbers: reading what was never written, and not waiting for a send.

        So from here on, an empty array is full of NaN. And requests are kept, since the monitor takes one that has been
        dropped for one that has ended.
        """

        def spoil(array: Array) -> None:
            if array.dtype.kind == "f":
                array.fill(np.nan)

        pass_results(np, "empty", spoil)
        pass_results(np, "empty_like", spoil)
        pass_results(Communicators, "_start", self.requests.append)

    def run(self, course: Any, trial: Any, *settings: Any) -> None:
        self.course = course  # the package that is run
        self.world = course.comm.world
        self.runs += 1
        self.folder = self.out / f"checkpoint-{self.runs}"
        self.tolerance = 1e-4  # of a result's largest element. Float32's rounding comes to about a hundredth of this.
        self.shared = np.random.default_rng([self.grid.pp.rank, self.grid.dp.rank])  # the same on the tp ranks
        self.own = np.random.default_rng(1000 + self.world.rank)
        self.calls = []
        trial(self, *settings)
        tracemalloc.stop()

    def find(self, kind: str, text: str) -> None:
        self.found.setdefault(kind, text)

    def call_started(self, call: Call) -> None:
        if call.group.size > 1:
            self.calls.append(call)

    def _right(self, value: Any) -> Any:
        """What the reference had in the place of `value`."""
        if self.course is self.reference:
            self.kept.append(value)
            return value
        return self.kept.popleft()

    def call(self, owner: Any, name: str, *arguments: Any) -> Any:
        """Calls a method, or a module's function. If that is the exercise's, its messages are compared."""
        before = len(self.calls)
        result = getattr(owner, name)(*arguments)
        if name in re.split("[ .]", self.exercise.functions):
            calls = self.calls[before:]
            if fault := overspending(calls, self._right(calls), self.exercise.spare):
                self.find("messages", f"{name} {fault}")
            if any(self.requests):
                self.find("messages", f"{name} returns without waiting for a nonblocking call, whose array is in use")
        return result

    def see(self, what: str, value: Any, kind: str = "numbers") -> None:
        """It must be the reference's, but for rounding."""
        right = pickle.loads(self._right(pickle.dumps(value)))  # `held` does not count a pickle
        if right is not None and (fault := _difference(np.asarray(value), np.asarray(right), self.tolerance)):
            self.find(kind, f"{what} {fault}")

    def count(self, what: str, number: int, spare: int = 1) -> None:
        """Of files or their pieces. It must not be more than `spare` times the reference's."""
        right = self._right(number)
        if number > spare * right:
            self.find("files", f"{what} is {number}, where {right} would do")

    def held(self) -> int:
        """The bytes of all arrays that have been made since the run's first call of this, wherever they are kept."""
        tracemalloc.start()
        with self.watchdog.lock:  # while it looks at a stack, it keeps that stack's arrays alive
            gc.collect()
            return sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.domain)  # 0 is Python's own

    def hold(self, what: str, nbytes: int, spare: float = 1.2) -> None:
        """It must not be much more than the reference's."""
        right = max(self._right(nbytes), 0)
        if nbytes > spare * right + SPARE_BYTES:
            self.find("memory", f"{what} is {nbytes:,} bytes, where {right:,} would do")


def pass_results(owner: Any, name: str, see: Any) -> None:
    """Has a function or a method give each of its results to `see`, before it returns that."""
    function = getattr(owner, name)

    def stand_in(*arguments: Any, **named: Any) -> Any:
        see(result := function(*arguments, **named))
        return result

    setattr(owner, name, stand_in)


def normal(random: Any, *shape: int) -> Array:
    return random.standard_normal(shape, np.float32)


def with_peak(function: Any, *arguments: Any) -> tuple[Any, int]:
    """Its result, and the most memory that it has taken at once."""
    tracemalloc.stop()
    tracemalloc.start()
    return function(*arguments), tracemalloc.get_traced_memory()[1]


def _difference(found: Array, right: Array, tolerance: float) -> str:
    """It names a pattern only if it has checked that."""
    if found.shape != right.shape or found.dtype.kind not in "fiu" or (right.ndim and found.dtype != right.dtype):
        return f"is {found.dtype}{list(found.shape)}, and should be {right.dtype}{list(right.shape)}"
    room = tolerance * abs(right).max(initial=0)
    wrong = ~(abs(found - right) <= room)
    if not wrong.any():
        return ""
    first = np.argwhere(wrong)[0].tolist()
    text = f"is {found.item(*first):.8g}, where the reference has {right.item(*first):.8g}"
    if not first:
        return text
    factor = np.vdot(found, right) / np.vdot(right, right) if room else 0
    if abs(found - factor * right).max() <= room * abs(factor):
        return f"is {factor:.5g} times the reference's"
    return f"is wrong in {wrong.sum()} of its {wrong.size} elements. That at {first} {text}"
