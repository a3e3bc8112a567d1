"""What each of a candidate's tensors should be. All of it is in float64.

Each link is taken from the candidate's own input to it, or from the reference's where the candidate gave none. So a
difference shows in the tensors that its cause touches and in no others. A tensor is worked out only when it is asked
for, so few are in memory at once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from mpar.arrays import Array, dtype_named
from mpar.golden.form import Fault, Step, link_of
from mpar.golden.keys import kind_of
from mpar.golden.passes import Computed, Rows
from mpar.golden.recipe import Recipe
from mpar.golden.rules import FLOAT32, Expected, Setting, Update, rounding
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict
from mpar.layout.blocks import Shape
from mpar.nn import Model
from mpar.optim.zero import clip_factor

SUM_ROUNDOFFS = 64  # of a norm, whose terms PyTorch adds in float32
Figures = Mapping[str, Mapping[str, float]]  # by key: the reference's `norm`, and its `tolerance`


class Reference(ABC):
    """What the first two links are judged by. The others need none."""

    name: str  # as in "the pack's"
    links: Sequence[str] = ("forward", "gradients")  # for which it has `figures`
    own = Recipe()
    model: Model | None = None  # mpar's, if that can take the passes again
    tied: str | None = None  # the name of a trained table that the head shares

    @abstractmethod
    def figures(self, step: int) -> Figures:
        """For the keys whose rounding it has measured."""

    @abstractmethod
    def computed(self, replay: "Replay") -> Computed:
        """Forward and backward by the replay's recipe, under the candidate's names."""

    def stored(self, step: int, key: str) -> Array | None:
        """Step 0 is the state that it starts from."""
        return None


class ModelReference(Reference):
    """One that can take the passes again with mpar's model, if it has that, and for any part of the batch."""

    @abstractmethod
    def batch(self, recipe: Recipe, step: int) -> list[Rows]:
        """The step's micro-batches, weighed as the recipe has it."""

    @abstractmethod
    def gradients_of(self, replay: "Replay", parts: Sequence[Rows]) -> Iterator[Computed]:
        """For each part of the batch by itself."""


class Case(ABC):
    """A candidate's steps, and their reference. A pack gives one, and so does a recording."""

    steps: dict[int, Step]
    shapes: Mapping[str, Shape]  # by each weight's name
    reference: Reference
    counts: Mapping[str, int]  # what a factor might equal, such as {"the dp degree": 2}
    samples = 1  # in a step, if that is known
    # The run's own settings, before any group's.
    owner: str  # of those, as in "the pack's"
    rates: Mapping[int, float]
    peak_rate: float
    decay: float
    decayed: frozenset[str]
    other_decayed: Mapping[str, frozenset[str]] = {}  # by the value of --decay_tensors

    @abstractmethod
    def begin(self, step: int) -> Verdict:
        """Make a step ready to be judged. Its verdict has no tensors yet."""

    @abstractmethod
    def replicas(self, step: int) -> Iterator[tuple[str, float, float, list[int]]]:
        """Each key whose copies are not the same bits: their largest distance, its tolerance, and those two ranks."""

    def faults(self, step: int) -> Iterator[Fault]:
        yield from ()

    def reference_for(self, key: str) -> Reference:
        return self.reference

    def is_chained(self, step: int) -> bool:
        """Does a replay of this step start from replayed weights? Then any fault can show in every kind of tensor."""
        return False

    @abstractmethod
    def expected(self, replay: "Replay", key: str, verdict: Verdict) -> Expected:
        """For the verdict, which is told of any allowance that was made."""

    def guessed(self, replay: "Replay", key: str) -> Expected:
        """For the search for a cause."""
        return replay.expected(key)


class Replay:
    """One step of a case, by one recipe."""

    def __init__(self, case: Case, recipe: Recipe, number: int) -> None:
        self.case, self.recipe, self.number, self.step = case, recipe, number, case.steps[number]
        self.shows_raw_gradients = not (recipe.clip_each or recipe.shown_clipped)
        self.has_own_gradients = self.shows_raw_gradients and self.step.has_all("grad")

    @cached_property
    def previous(self) -> "Replay":
        return Replay(self.case, self.recipe, self.number - 1)

    def expected(self, key: str) -> Expected:
        link, reference = link_of(key), self.case.reference_for(key)
        figures = reference.figures(self.number) if link in reference.links else {}
        if link == "batch":
            expected = Expected(self.case.reference.stored(self.number, key))
        elif link == "clip":
            expected = self._of_clip(key)
        elif link == "update":
            expected = self._of_update(key)
        else:
            expected = Expected(self._of_passes(key))
        if key not in figures:
            return expected
        # Rounding grows with the tensor, which another recipe may have made larger.
        norm, tolerance = figures[key]["norm"], figures[key]["tolerance"]
        return Expected(expected.values, tolerance * max(1.0, distance(expected.values) / norm if norm else 1.0))

    # What the step starts from.

    def start(self, key: str) -> Array:
        """A weight, or a state of its rule."""
        kind, _, name = key.partition("/")
        is_state = kind != "param"
        own, is_new = f"before_{key}" if is_state else f"old/{name}", name in self.step.handed_over
        if is_state and (self.recipe.state_lost_at == self.number or (is_new and not self.step.has(own))):
            return np.zeros(self.case.shapes[name])
        # A state should be as the last step left it. A weight may have been changed since, on purpose.
        was_left = is_state and self.number > 1 and self.previous.step.has(key) and not is_new
        if self.step.has(own) and not was_left:
            return self.step.wide(own)
        if self.number > 1:
            return self.previous.end(key)
        values = self.case.reference.stored(0, key)
        if values is None:
            return np.zeros(self.case.shapes[name])
        if self.recipe.start_dtype and not is_state:
            values = values.astype(dtype_named(self.recipe.start_dtype))
        return values.astype(np.float64, copy=False)

    def end(self, key: str) -> Array:
        """What the step leaves to the next."""
        if self.step.has(key):
            return self.step.wide(key)
        if not self.case.is_chained(self.number + 1) and (kind_of(key) == "param" or not self.step.keys):
            return self.case.reference.stored(self.number, key).astype(np.float64, copy=False)  # type: ignore[union-attr]
        return self._of_update(key).values

    # Forward and backward.

    @cached_property
    def computed(self) -> Computed:
        return self.case.reference.computed(self)

    def _of_passes(self, key: str) -> Array:
        kind, _, name = key.partition("/")
        if kind in ("act", "token_loss"):
            return self.case.reference_for(key).computed(self).read(key)
        if kind != "grad":
            return self.computed.read(key) * self.recipe.scale
        if name in self.recipe.frozen:
            return np.zeros(self.case.shapes[name])
        return self.gradient(name) * (self.clip(name) if self.recipe.shown_clipped else 1.0)

    def gradient(self, name: str) -> Array:
        grad = self.computed.read(f"grad/{name}") * self.recipe.scale
        if self.step.has(f"carried/{name}"):
            return grad + self.step.wide(f"carried/{name}")
        if self.recipe.carried and self.number > 1 and name in self.previous.step.settings:
            return grad + (self.previous.used if self.recipe.carried == "clipped" else self.previous.taken)(name)
        return grad

    # The clip.

    def taken(self, name: str) -> Array:
        """The gradient that goes to the clip."""
        key = f"grad/{name}"
        return self.step.wide(key) if self.shows_raw_gradients and self.step.has(key) else self.gradient(name)

    @cached_property
    def squares(self) -> Mapping[str, float]:
        """Of the gradients that are clipped."""
        if self.has_own_gradients:
            return self.step.squares
        if self.recipe.carried:
            return {name: distance(self.gradient(name)) ** 2 for name in self.step.settings}
        return {name: square * self.recipe.scale**2 for name, square in self.computed.squares.items()}

    @cached_property
    def norms(self) -> Mapping[str, float]:
        if self.recipe.takes_own_norm and self.step.has("grad_norm"):
            return dict.fromkeys(self.squares, float(self.step.read("grad_norm")))
        if self.recipe.norms:
            return self.recipe.norms(self.squares)
        lost = self.computed.lost_square if self.recipe.counts_lost_term else 0.0
        norms, order = dict[str, float](), self.step.clip.norm_type
        for names in self.step.clip.groups:
            if order == 2:
                norm = math.sqrt(sum(self.squares[name] for name in names) + lost)
            else:
                norm = float(np.linalg.norm([np.linalg.norm(self.taken(name).ravel(), order) for name in names], order))
            norms |= dict.fromkeys(names, norm)
        return norms

    def clip(self, name: str) -> float:
        """The factor."""
        recipe, clip = self.recipe, self.step.clip
        limit = clip.limit if recipe.limit is None else recipe.limit
        epsilon = clip.epsilon if recipe.clip_epsilon is None else recipe.clip_epsilon
        return clip_factor(self.norms[name], limit, epsilon) * recipe.clip_ratio

    def _of_clip(self, key: str) -> Expected:
        if key == "grad_norm":
            return Expected(np.array(self.norms[next(iter(self.step.settings))]))
        name, clip = key.partition("/")[2], self.step.clip
        grad = self.taken(name)
        values = grad * self.clip(name) if clip.norm_type else grad.clip(-clip.limit, clip.limit)
        largest = max(map(math.prod, self.case.shapes.values()))
        sums = SUM_ROUNDOFFS * FLOAT32 * max(1.0, math.sqrt(largest / 2**12))
        return Expected(values, rounding(self.step.roundoff(key), values) + sums * distance(values))

    # The update.

    def used(self, name: str) -> Array:
        """The gradient that goes to the rule."""
        if self.step.has(f"used/{name}"):
            return self.step.wide(f"used/{name}")
        return self.taken(name) * self.clip(name)

    def setting(self, name: str) -> Setting:
        case, recipe, own = self.case, self.recipe, self.step.settings[name]
        rate = own.rate * recipe.rate_ratio * dict(recipe.step_ratios).get(self.number, 1.0)
        if name in recipe.unscheduled and case.rates[self.number]:
            rate = own.rate * case.peak_rate / case.rates[self.number]
        decay = own.decay
        if recipe.decay is not None or recipe.decayed is not None:
            is_decayed = name in (case.decayed if recipe.decayed is None else recipe.decayed)
            decay = is_decayed * ((own.decay or case.decay) if recipe.decay is None else recipe.decay)
        if recipe.decay_rate is not None and rate:
            decay *= recipe.decay_rate / rate
        number = own.number + recipe.extra_updates
        if recipe.count_is_lost and recipe.state_lost_at and self.number >= recipe.state_lost_at:
            number = self.number - recipe.state_lost_at + 1
        changes = {} if own.is_muon else dict(recipe.settings)  # which are guesses about Adam
        return replace(own, rate=rate, decay=decay, number=number, **changes)

    def update(self, name: str) -> Update:
        def own(kind: str) -> Array | None:
            is_exact = kind not in dict(self.recipe.rounded)  # the update may have had more bits than were kept
            return self.step.wide(f"{kind}/{name}") if self.step.has(f"{kind}/{name}") and is_exact else None

        def before(kind: str) -> Array:
            return self.start(f"{kind}/{name}")

        def roundoff(kind: str) -> float:
            return self.step.roundoff(f"{kind}/{name}")

        return Update(name, self.setting(name), partial(self.used, name), before, own, roundoff)

    def _of_update(self, key: str) -> Expected:
        kind, _, name = key.partition("/")
        if name in self.recipe.frozen or name not in self.step.settings:
            return Expected(self.start(key))
        update = self.update(name)
        return update.setting.rule(update, kind)
