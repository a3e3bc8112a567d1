"""ZeRO's three policies differ in how long a rank keeps a unit's whole gradients and weights.

                  optimizer state     gradients                   weights
    ZeRO-1        its own stretch     all, for the whole step     all, always
    ZeRO-2        its own stretch     a unit's, for its backward  all, always
    ZeRO-3        its own stretch     a unit's, for its backward  a unit's and the next one's, for a pass

The runner calls a policy before and after each unit. `kind` is the pass: F, B, or B's halves I and W. `later` is the
units that the pass has still to run. ZeRO-1 sends nothing here; optim/zero2.py and optim/zero3.py do.
"""

from collections.abc import Sequence

from mpar.nn import Layer
from mpar.optim.reducer import Reducer

ADDING_TO_GRADIENTS = ("B", "W")


class Zero1:
    """Gradients add up in whole buffers, which the reducer sums once a step."""

    def __init__(self, reducer: Reducer) -> None:
        self.reducer = reducer

    def before_unit(self, kind: str, unit: Layer, later: Sequence[Layer]) -> None:
        if kind in ADDING_TO_GRADIENTS:
            self.reducer.prepare(unit)

    def after_unit(self, kind: str, unit: Layer, later: Sequence[Layer], is_final: bool = False) -> None:
        """`is_final`: no later pass of this step adds to the unit's gradients."""
        if is_final:
            self.reducer.mark_final(unit)
