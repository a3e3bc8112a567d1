"""Testing a hypothesis against a candidate's tensors: does its replay explain them all, and with what value?"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.golden.keys import kind_of
from mpar.golden.replay import Recipe, Replayer, Values
from mpar.golden.rerun import start_of
from mpar.golden.tolerance import distance, update_error

FIT_ROUNDS = 12
LONGEST_MOVE = 2.0  # in one round. The values are logarithms, or near 1.


@dataclass
class Evidence:
    replayer: Replayer
    steps: range  # through which the fault is taken to act. The candidate's tensors are those of the last.
    found: Mapping[str, Array]
    tolerances: Mapping[str, float]
    differing: list[str]

    @property
    def own(self) -> Recipe:
        return self.replayer.own

    @property
    def step(self) -> int:
        return self.steps[-1]

    def expected(self, key: str) -> Array:
        return self.replayer.read(self.step, key)

    @cached_property
    def kinds(self) -> set[str]:
        """Of the tensors that differ."""
        return set(map(kind_of, self.differing))

    @property
    def update_kinds(self) -> tuple[str, ...]:
        return (*self.replayer.groups.kinds, "param")

    def may_be_in(self, *kinds: str) -> bool:
        """Could it be a fault that shows only in these kinds? Over several steps, any fault reaches every kind."""
        return len(self.steps) > 1 or self.kinds <= set(kinds)

    def replay(self, **changes: Any) -> Values:
        return self.replayer.replay(replace(self.own, **changes), self.steps)

    def is_explained_by(self, **changes: Any) -> bool:
        values, frozen = self.replay(**changes), changes.get("frozen", ())
        for key in sorted(self.found, key=lambda key: key not in self.differing):
            kind, _, name = key.partition("/")
            # A stack may log the right loss or norm and not use it, and may keep the moments of a weight that it skips.
            if key not in self.differing and (kind in ("loss", "grad_norm", "dact") or name in frozen):
                continue
            guess = values.get(key, self.expected(key))
            tolerance = self.tolerances[key] * max(1.0, self._growth(key, guess))
            if kind == "param":
                tolerance = max(tolerance, self._update_tolerance(name, values))
            if not distance(self.found[key], guess) <= tolerance:
                return False
        return True

    def _growth(self, key: str, guess: Array) -> float:
        """A replayed tensor's norm over the pack's. Its rounding grows with it."""
        norm = distance(self.expected(key))
        return distance(guess) / norm if norm else 1.0

    def _update_tolerance(self, name: str, values: Values) -> float:
        """A weight's tolerance depends on where its gradient is near zero, and the replay's gradient may be another."""
        mean, square = f"exp_avg/{name}", f"exp_avg_sq/{name}"
        if mean not in self.tolerances or square not in self.tolerances:
            return 0.0
        mean_tolerance = self.tolerances[mean] * self._growth(mean, values[mean])
        updates = start_of(self.replayer.pack)[1] + self.step
        error = update_error(mean_tolerance, values[square], self.replayer.options, updates)
        return self.replayer.step_of(self.own, self.step, name).rate * error

    def solve(self, changes_for: Callable[[float], Mapping[str, Any]], start: float, second: float) -> float | None:
        """The value that brings the replay closest to the tensors that differ, by Gauss-Newton steps along secants."""
        keys = [key for key in self.differing if self.tolerances[key]]

        def residual(value: float) -> Array:
            values = self.replay(**changes_for(value))
            gaps = [
                (values.get(key, self.expected(key)) - self.found[key]).ravel() / self.tolerances[key] for key in keys
            ]
            return np.concatenate(gaps)

        if not keys:
            return None
        before, value = start, second
        gap_before = residual(before)
        for _ in range(FIT_ROUNDS):
            gap = residual(value)
            slope = (gap - gap_before) / (value - before)
            steepness = float(slope @ slope)
            if not 0 < steepness < math.inf:
                return None
            move = -float(slope @ gap) / steepness
            if abs(move) * math.sqrt(steepness) < 0.01:  # of a tolerance
                return value + move if abs(move) <= LONGEST_MOVE else None  # or the value hardly matters
            before, gap_before = value, gap
            value += max(-LONGEST_MOVE, min(move, LONGEST_MOVE))
        return None
