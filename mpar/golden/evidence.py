"""Testing a hypothesis against a candidate's tensors: does its replay explain them all, and with what value?"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array
from mpar.golden.keys import kind_of
from mpar.golden.passes import Rows
from mpar.golden.recipe import Recipe
from mpar.golden.tolerance import distance
from mpar.nn import Model

OF_PASSES = frozenset(("act", "token_loss", "loss", "dact", "grad"))  # the kinds that forward and backward give
FIT_ROUNDS = 12
LONGEST_MOVE = 2.0  # in one round. The values are logarithms, or near 1.
MOST_TO_FIT = 2**18  # elements
FEWEST_TO_FIT = 4  # values in all, since a free number would explain any one
ROUNDINGS = 4  # that a tensor which is kept in 16 bits may have been through


class Found(NamedTuple):
    """One step of a candidate."""

    sizes: Mapping[str, int]  # by key, in the order of execution
    read: Callable[[str], Array]
    figures: Mapping[str, Mapping[str, float]]  # each key's `norm` in the reference, and its `tolerance`


class Replayed(Protocol):
    def alternatives(self, key: str) -> Iterator[Array]:
        """What a stack with the recipe might record under this key. The first is the likeliest."""

    def tolerance(self, key: str) -> float:
        """If this is above the reference's own."""


class Case(ABC):
    """A candidate's steps, and the means to replay them. A pack gives one, and so does a recording."""

    own: Recipe  # the reference's
    found: dict[int, Found]
    model: Model | None  # None if forward and backward cannot be run again
    tied: str | None  # the name of a trained table that the head shares
    reference = "the pack's"

    @abstractmethod
    def replay(self, recipe: Recipe, step: int) -> Replayed: ...

    @abstractmethod
    def samples(self, step: int) -> int: ...

    def is_chained(self, step: int) -> bool:
        """Does a replay of this step start from replayed weights? Then any fault can show in every kind of tensor."""
        return False

    def unexplained(self, recipe: Recipe, step: int, keys: Sequence[str]) -> Iterator[str]:
        found, replayed, rounded = self.found[step], self.replay(recipe, step), dict(recipe.rounded)

        def is_near(key: str, guess: Array) -> bool:
            norm, tolerance, size = found.figures[key]["norm"], found.figures[key]["tolerance"], distance(guess)
            tolerance *= max(1.0, size / norm if norm else 1.0)  # rounding grows with the tensor
            if dtype := rounded.get(kind_of(key)):
                tolerance += ROUNDINGS * 2.0 ** -SIGNIFICANT_BITS[dtype] * size
            error = distance(found.read(key), guess)
            return error <= tolerance or error <= replayed.tolerance(key)

        with np.errstate(all="ignore"):
            for key in keys:
                if not any(is_near(key, guess) for guess in replayed.alternatives(key)):
                    yield key

    def first_unexplained(self, recipe: Recipe) -> "Evidence | None":
        for step, found in self.found.items():
            if differing := list(self.unexplained(recipe, step, list(found.sizes))):
                return Evidence(self, recipe, step, differing, set(map(kind_of, found.sizes)))
        return None


class CaseWithBatches(Case):
    """One whose samples mpar can take through its own model."""

    @abstractmethod
    def means(self) -> list[int | str | None]:
        """The values that a recipe's `mean` can have."""

    @abstractmethod
    def batch(self, recipe: Recipe, step: int) -> list[Rows]: ...

    @abstractmethod
    def gradients_of(self, recipe: Recipe, step: int, parts: Sequence[Rows], keys: Sequence[str]) -> Array:
        """[parts, elements]: those keys, end to end, for each part of the batch by itself."""


class Guess(NamedTuple):
    cause: str
    words: str
    changes: Mapping[str, Any]  # to the recipe
    is_fitted: bool = False  # with a free number that is not a round one, which could explain other causes too


@dataclass
class Evidence:
    """The first step that the recipe `own` does not explain. Only tensors of the kinds in `scope` count."""

    case: Case
    own: Recipe
    step: int
    differing: list[str]
    scope: Collection[str]

    @cached_property
    def kinds(self) -> set[str]:
        """Of the tensors that differ."""
        return set(map(kind_of, self.differing))

    @property
    def found(self) -> Found:
        return self.case.found[self.step]

    def within(self, kinds: Collection[str]) -> "Evidence":
        return replace(self, differing=[key for key in self.differing if kind_of(key) in kinds], scope=kinds)

    def may_be_in(self, *kinds: str) -> bool:
        """Could it be a fault that shows only in these kinds?"""
        return self.case.is_chained(self.step) or self.kinds <= set(kinds)

    def agrees_in(self, kind: str) -> bool:
        return kind not in self.kinds and any(kind_of(key) == kind for key in self.found.sizes)

    def smallest(self, keys: Sequence[str]) -> list[str]:
        """As many of these as are quick to work with, and at least one."""
        keys = sorted(keys, key=self.found.sizes.__getitem__)
        totals = np.cumsum([self.found.sizes[key] for key in keys])
        return keys[: max(1, int((totals <= MOST_TO_FIT).sum()))]

    def fits(self, changes: Mapping[str, Any], steps: Sequence[int]) -> bool:
        """A wrong guess fails soonest on the small tensors that differ, so those go first."""
        recipe, differing = replace(self.own, **changes), set(self.differing)
        for step in steps:
            sizes = self.case.found[step].sizes
            keys = sorted((key for key in sizes if kind_of(key) in self.scope), key=sizes.__getitem__)
            keys.sort(key=lambda key: key not in differing)
            if any(self.case.unexplained(recipe, step, keys)):
                return False
        return True

    def solve(self, changes_for: Callable[[float], Mapping[str, Any]], start: float, second: float) -> float | None:
        """The value that brings the replay closest to the tensors that differ, by Gauss-Newton steps along secants."""
        tolerances = {key: self.found.figures[key]["tolerance"] for key in self.differing}
        keys = self.smallest([key for key in self.differing if tolerances[key]])

        def residual(value: float) -> Array:
            replayed = self.case.replay(replace(self.own, **changes_for(value)), self.step)
            with np.errstate(all="ignore"):
                gaps = [(next(replayed.alternatives(key)) - self.found.read(key)) / tolerances[key] for key in keys]
            return np.concatenate([np.ravel(gap) for gap in gaps])

        if not keys or sum(sum(found.sizes.values()) for found in self.case.found.values()) < FEWEST_TO_FIT:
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

    def solved(
        self,
        cause: str,
        own: float,
        changes_for: Callable[[float], Mapping[str, Any]],
        say: Callable[[float], str],
        near: float | None = None,
    ) -> Iterator[Guess]:
        """Guesses at one positive number: as people would set it, and as it is fitted."""
        start = math.log(near or own)
        log = self.solve(lambda log: changes_for(math.exp(log)), start, start + 0.1)
        if log is not None:
            value = math.exp(log)
            for digits in (1, 2):
                rounded = float(f"{value:.{digits}g}")
                yield Guess(cause, say(rounded), changes_for(rounded))
            if say(value) != say(own):  # a number too near the reference's to be told from it only fits the rounding
                yield Guess(cause, say(value), changes_for(value), is_fitted=True)
