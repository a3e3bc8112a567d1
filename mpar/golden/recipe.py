"""How a step is taken. A hypothesis about a candidate changes some part of the reference's own recipe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Squares = Mapping[str, float]  # each gradient's squared norm, by its weight's name
Norms = Callable[[Squares], Mapping[str, float]]  # from those to the norm that each is clipped by


class ClipEach(NamedTuple):
    """A clip for each micro-batch."""

    size: int
    limit: float
    is_running: bool  # it clips the sum so far, and not the micro-batch's own gradient


@dataclass(frozen=True)
class Recipe:
    # Forward and backward.
    start_dtype: str | None = None  # that the initial weights are rounded to
    config: tuple[tuple[str, Any], ...] = ()  # changes to the model's
    mean: int | str | None = None  # for a pack, the size of its loss's groups; for a recording, a convention's name
    lost: frozenset[int] = frozenset()  # samples that add nothing to the gradient
    counts_lost: bool = True  # their targets are in the loss's divisor all the same
    balance: float = 0.0
    z_loss: float = 0.0
    smoothing: float = 0.0
    tied: str = "both"  # the terms of a tied table's gradient: "both", "embedding" or "head"
    clip_each: ClipEach | None = None
    # What then happens to the gradients.
    scale: float = 1.0
    carried: str | None = None  # the last step's gradient stays, "clipped" or "raw"
    shown_clipped: bool = False  # the candidate records them after its clip
    rounded: tuple[tuple[str, str], ...] = ()  # kinds of tensor, each with the 16-bit type that it is kept in
    # The clip.
    norms: Norms | None = None  # None: the whole norm
    counts_lost_term: bool = False  # the norm has the tied term that the gradient lacks
    limit: float = 0.0
    clip_epsilon: float = 0.0
    clip_ratio: float = 1.0
    # The update.
    rate_ratio: float = 1.0
    step_ratios: tuple[tuple[int, float], ...] = ()  # further ratios for the rates of single steps
    unscheduled: frozenset[str] = frozenset()  # these keep the `steady_rate`
    steady_rate: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    epsilon: float = 0.0
    epsilon_place: str = "last"  # or "uncorrected", before the bias correction; or "inside", under the root
    decay: float = 0.0
    decayed: frozenset[str] = frozenset()
    decay_is_coupled: bool = False  # added to the gradient, as Adam has it
    decay_rate: float | None = None  # that the decay is multiplied by, if not the step's own rate
    frozen: frozenset[str] = frozenset()
    extra_updates: float = 0  # added to the count in the bias correction
    state_lost_at: int | None = None  # the step that starts from zeros
    count_is_lost: bool = False  # and from an update count of 1

    @property
    def of_passes(self) -> tuple[Any, ...]:
        """All that forward and backward depend on."""
        loss = (self.mean, self.lost, self.counts_lost, self.balance, self.z_loss, self.smoothing)
        return (self.start_dtype, self.config, *loss, self.tied, self.clip_each)

    def has_gradients_of(self, other: "Recipe") -> bool:
        mine, theirs = ((each.of_passes, each.scale, each.carried, each.shown_clipped) for each in (self, other))
        return mine == theirs
