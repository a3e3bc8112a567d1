"""Before a tensor is failed: could the update have magnified rounding that has already passed?

Adam divides by a gradient's size. So if rounding turns the sign of one that is near zero, its weight moves a whole step
the other way, and later steps feel that. A second moment squares a gradient, and so weighs its errors differently.
The reference is then worked out again from the candidate's own tensors that have passed, with the same tolerances.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from mpar.arrays import Array
from mpar.golden import muon
from mpar.golden.evidence import OF_PASSES
from mpar.golden.keys import kind_of
from mpar.golden.replay import AsInPack, PackCase, Replay
from mpar.golden.tolerance import distance
from mpar.optim.groups import RUNS_ADAMW

Figures = Callable[[int], Mapping[str, Mapping[str, float]]]  # the pack's, for a step


class Undone(AsInPack):
    """The weights before a step that the candidate gives alone, from its weights after it.

    One that lies further from the pack's than rounding allows is not believed.
    """

    is_estimated = True

    def __init__(self, case: PackCase, step: int, figures: Figures) -> None:
        super().__init__(case, case.own, step - 1)
        self.figures = figures(step - 1)
        self.next = Replay(case, case.own, step, AsInPack(case, case.own, step - 1))

    def state(self, key: str) -> Array:
        expected, (kind, _, name) = super().state(key), key.partition("/")
        if kind != "param" or self.case.groups.of(name).rule is not RUNS_ADAMW:
            return expected
        mean, square = (self.next.state(f"{moment}/{name}") for moment in ("exp_avg", "exp_avg_sq"))
        told, after = self.next.told(name), self.case.found[self.next.step].read(key)
        undone = (after + self.next.adams_change(name, mean, square)) / (1 - told.rate * told.decay)
        return undone if distance(undone, expected) <= self.figures[key]["tolerance"] else expected


class SecondLook:
    """`case` has this step, and the one before if that has passed."""

    def __init__(self, case: Callable[[], PackCase], step: int, figures: Figures) -> None:
        self._case, self.step, self.figures = case, step, figures

    @cached_property
    def replay(self) -> Replay:
        case, step = self._case(), self.step
        if step > 1 and step - 1 not in case.found and case.has_all("param", step):
            return Replay(case, case.own, step, Undone(case, step, self.figures))
        if case.has_all("param", step - 1):
            return case.replay(case.own, step)
        return Replay(case, case.own, step, AsInPack(case, case.own, step - 1))

    @property
    def has_own_start(self) -> bool:
        return self.replay.before.is_estimated or isinstance(self.replay.before, Replay)

    def references(self, key: str) -> Iterator[tuple[Array, str]]:
        """Each with the field of the verdict that says where it came from."""
        replay, is_of_passes = self.replay, kind_of(key) in OF_PASSES or key == "grad_norm"
        if (replay.case.lacking and not is_of_passes) or (kind_of(key) in OF_PASSES and not self.has_own_start):
            return
        with np.errstate(all="ignore"):
            for values in replay.alternatives(key):
                yield values, "restarted" if is_of_passes and self.has_own_start else "own_update"
        if muon.is_iterated_in_bfloat16(replay, key):
            yield replay.case.found[self.step].read(key), "bfloat16_muon"
