"""Trying guesses against a candidate's tensors: does the replay of one explain them all, and with what value?

A cause is stated only if its replay explains every step of the candidate, and no other cause does as well. If none
does, one is sought for the tensors that come first, and then another for what remains.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array
from mpar.files.progress import Counting
from mpar.golden.form import OF_PASSES, Step
from mpar.golden.keys import kind_of
from mpar.golden.recipe import Recipe
from mpar.golden.replay import Case, Replay
from mpar.golden.rules import Unjudged
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict

MOST_CAUSES = 3
FIT_ROUNDS = 12
LONGEST_MOVE = 2.0  # in one round. The values are logarithms, or near 0.
MOST_TO_FIT = 2**18  # elements
FEWEST_TO_FIT = 4  # values from the first step that differs on, since a free number would explain one or two
ROUNDINGS = 4  # that a tensor which is kept in 16 bits may have been through

# Where a cause first shows. It leaves all that comes before as it should be.
ANYWHERE, FORWARD, BACKWARD, CLIP, STATE, WEIGHTS = range(6)
PLACE_OF_KIND = dict.fromkeys(OF_PASSES, BACKWARD) | {"act": FORWARD, "token_loss": FORWARD}
PLACE_OF_KIND |= {"grad_norm": CLIP, "clipped": CLIP, "param": WEIGHTS}

Changes = Mapping[str, Any]  # to a recipe


class Guess(NamedTuple):
    """What a candidate may have done, in words and as changes to the recipe."""

    words: str
    changes: Changes
    is_fitted: bool = False  # with a free number that is not a round one, which could explain other causes too
    cause: str = ""  # if not its row's


class Row(NamedTuple):
    """One cause in the table."""

    cause: str
    place: int
    guesses: Callable[["Evidence"], Iterable[Guess]]


Table = Sequence[Sequence[Row]]  # in tiers, the cheap ones first


def unexplained(case: Case, recipe: Recipe, number: int, keys: Iterable[str]) -> Iterator[str]:
    # A stack may report the right loss or norm and not use it, or keep the moments of a weight that it skips.
    reported = (recipe.changed(lost=frozenset(), scale=1.0), case.reference.own)
    replays = [Replay(case, each, number) for each in (recipe, recipe.changed(frozen=frozenset()), *reported)]
    for key in keys:
        count = 2 if recipe.frozen and kind_of(key) != "param" else 1
        if kind_of(key) in ("loss", "grad_norm", "dact") or recipe.clip_each:
            count = len(replays)
        with suppress(Unjudged):
            if not any(_is_near(replay, key) for replay in replays[:count]):
                yield key


def _is_near(replay: Replay, key: str) -> bool:
    values, tolerance = replay.case.guessed(replay, key)
    if dtype := dict(replay.recipe.rounded).get(kind_of(key)):
        tolerance += ROUNDINGS * 2.0 ** -SIGNIFICANT_BITS[dtype] * distance(values)
    return distance(replay.step.read(key), values) <= tolerance


@dataclass
class Evidence:
    """The first step that the recipe `own` does not explain. Only tensors of the kinds in `scope` count."""

    case: Case
    own: Recipe
    step: Step
    differing: list[str]
    scope: Collection[str]

    @classmethod
    def against(cls, case: Case, recipe: Recipe, scope: Collection[str]) -> "Evidence | None":
        for step in case.steps.values():
            keys = [key for key in step.keys if kind_of(key) in scope]
            if differing := list(unexplained(case, recipe, step.number, keys)):
                return cls(case, recipe, step, differing, scope)
        return None

    @cached_property
    def kinds(self) -> set[str]:
        """Of the tensors that differ."""
        return set(map(kind_of, self.differing))

    @cached_property
    def replay(self) -> Replay:
        return Replay(self.case, self.own, self.step.number)

    def within(self, kinds: Collection[str]) -> "Evidence":
        return replace(self, differing=[key for key in self.differing if kind_of(key) in kinds], scope=kinds)

    def agrees_in(self, *kinds: str) -> bool:
        return any(kind_of(key) in set(kinds) - self.kinds for key in self.step.keys)

    def may_start_at(self, place: int) -> bool:
        """All before that place agrees, and the place itself is not known to."""
        if self.case.is_chained(self.step.number):
            return True
        witnesses = {FORWARD: ("act", "token_loss", "grad"), BACKWARD: ("grad",)}.get(place, ())
        return all(PLACE_OF_KIND.get(kind, STATE) >= place for kind in self.kinds) and not self.agrees_in(*witnesses)

    def smallest(self, keys: Iterable[str]) -> list[str]:
        """As many of these as are quick to work with, and at least one."""
        keys = sorted(keys, key=self.step.size)
        totals = np.cumsum([self.step.size(key) for key in keys])
        return keys[: max(1, int((totals <= MOST_TO_FIT).sum()))]

    def fits(self, changes: Changes, steps: Iterable[Step]) -> bool:
        """A wrong guess fails soonest on the small tensors that differ, so those go first."""
        recipe, differing = self.own.changed(**changes), set(self.differing)
        for step in steps:
            keys = sorted((key for key in step.keys if kind_of(key) in self.scope), key=step.size)
            keys.sort(key=lambda key: key not in differing)
            if any(unexplained(self.case, recipe, step.number, keys)):
                return False
        return True

    def solve(self, changes_for: Callable[[float], Changes], start: float, second: float) -> float | None:
        """The value that brings the replay closest to the tensors that differ, by Gauss-Newton steps along secants."""
        tolerances = {key: self.replay.expected(key).tolerance for key in self.smallest(self.differing)}
        keys = [key for key in tolerances if tolerances[key]]

        def residual(value: float) -> Array:
            replay = Replay(self.case, self.own.changed(**changes_for(value)), self.step.number)
            gaps = [(replay.expected(key).values - self.step.read(key)) / tolerances[key] for key in keys]
            return np.concatenate([np.ravel(gap) for gap in gaps])

        # The steps that agree are no evidence for a number, as any that is small enough leaves them so.
        from_here = [step for step in self.case.steps.values() if step.number >= self.step.number]
        if not keys or sum(step.size(key) for step in from_here for key in step.keys) < FEWEST_TO_FIT:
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
        self, own: float, changes_for: Callable[[float], Changes], say: Callable[[float], str], near: float = 0.0
    ) -> Iterator[Guess]:
        """Guesses at one positive number: as people would set it, and as it is fitted."""
        if near or own:
            start = math.log(near or own)
            log = self.solve(lambda log: changes_for(math.exp(log)), start, start + 0.1)
            value = None if log is None else math.exp(log)
        else:  # a term that the reference lacks is linear in its number, so two replays give that
            value = self.solve(changes_for, 0.0, 0.01)
        if value and value > 0:
            for digits in (1, 2):
                rounded = float(f"{value:.{digits}g}")
                yield Guess(say(rounded), changes_for(rounded))
            if say(value) != say(own):  # a number too near the reference's to be told from it only fits the rounding
                yield Guess(say(value), changes_for(value), is_fitted=True)


class Causes(NamedTuple):
    """In the order of execution. Within one list, the tensors cannot tell which."""

    found: list[list[Guess]]
    remaining: str | None = None  # the first key that they leave unexplained

    @classmethod
    def of(cls, seen: Mapping[str, str]) -> "Causes":
        """From the words for each."""
        return cls([[Guess(words, {}, cause=cause)] for cause, words in seen.items()])

    def state(self, verdict: Verdict) -> None:
        sentences = []
        for guesses in self.found:
            words = "; or ".join(guess.words for guess in guesses)
            sentences.append(words if len(guesses) == 1 else f"these tensors cannot tell which: {words}")
        if sentences and self.remaining:
            sentences.append(f"something else differs too, first in {self.remaining}")
        verdict.causes = [guesses[0].cause for guesses in self.found if len(guesses) == 1]
        verdict.cause = verdict.causes[0] if verdict.causes and len(self.found[0]) == 1 else None
        verdict.explanation = "; and ".join(sentences) or None


@np.errstate(all="ignore")  # a wrong guess may overflow
def find_causes(case: Case, table: Table, scope: Collection[str] = ()) -> Causes:
    """`scope` has the kinds of tensor to be explained, if not all."""
    scope = scope or {kind_of(key) for step in case.steps.values() for key in step.keys}
    recipe, progress = case.reference.own, Counting("guesses at the cause tried")
    found: dict[str, list[Guess]] = {}
    fallback = None  # to which the search returns, if what it has taken on trial does not lead to the end
    while evidence := Evidence.against(case, recipe, scope):
        so_far = Causes(list(found.values()), f"{evidence.differing[0]} of step {evidence.step.number}")
        guesses, is_on_trial = _next_cause(evidence, table, progress, found)
        if not guesses or len(found) == MOST_CAUSES:
            return fallback or so_far
        if is_on_trial:
            fallback = fallback or so_far
        found.setdefault(guesses[0].cause, guesses)
        recipe = recipe.changed(**guesses[0].changes)
    return Causes(list(found.values()))


def _next_cause(
    evidence: Evidence, table: Table, progress: Counting, taken: Collection[str]
) -> tuple[list[Guess], bool]:
    """For all the tensors; or those up to the gradients; or all but the weights. Or else a guess to take on trial."""
    if max(map(evidence.step.size, evidence.step.keys)) == 1:  # any two causes can be made to fit a few numbers
        return _explanations(evidence, table, progress, taken)[0], False
    parts = [evidence, evidence.within(OF_PASSES), evidence.within({*evidence.scope} - {"param"})]
    on_trial, sizes = [], {0}
    for part in parts:
        if len(part.differing) not in sizes:
            sizes.add(len(part.differing))
            always, so_far = _explanations(part, table, progress, taken)
            if always:
                return always, False
            on_trial += so_far
    return on_trial[:1], True


def _explanations(
    evidence: Evidence, table: Table, progress: Counting, taken: Collection[str]
) -> tuple[list[Guess], list[Guess]]:
    """The best guess for each cause that fits every step; and the guesses that fit only up to the one in hand."""
    steps, here = list(evidence.case.steps.values()), evidence.step.number
    up_to_here, later = steps[:here][::-1], steps[here:]
    always: dict[str, Guess] = {}
    so_far = []
    for rows in table:
        for cause, place, guesses in rows:
            for guess in guesses(evidence) if evidence.may_start_at(place) else ():
                progress.advance()
                guess = guess._replace(cause=guess.cause or cause)
                is_new = guess.cause not in taken or "step_ratios" in guess.changes  # each step has a rate of its own
                is_better = guess.cause not in always or always[guess.cause].is_fitted > guess.is_fitted
                if not is_new or not is_better or not evidence.fits(guess.changes, up_to_here):
                    continue
                if evidence.fits(guess.changes, later):
                    always[guess.cause] = guess
                else:
                    so_far.append(guess)
        # A fitted guess counts only if no other kind does.
        if plain := [guess for guess in always.values() if not guess.is_fitted]:
            return plain, []
    return list(always.values()), sorted(so_far, key=lambda guess: guess.is_fitted)
