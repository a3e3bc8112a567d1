"""Who else holds a parameter, by the names of the mesh's axes.

                            copies along            gradient summed over
    a linear weight         sharding, dp            sharding, dp
    a norm's gain           tp, sharding, dp        sharding, dp; and tp under sequence parallelism
    a tied embedding        pp, sharding, dp        pp, sharding, dp
    an expert's weight      sharding                sharding, when the experts are spread over dp

The reduction, the gradient norm and checkpoints all read this, and have no case for any kind of parameter.
"""

from typing import NamedTuple

from mpar.layout.params import ParamSpec, PerAxis

# Stages come before sharding: once it has scattered a gradient, two stages would hold different stretches of it.
REDUCTION_ORDER = ("pp", "tp", "sharding", "dp")
# Along these, each copy has met different data or a different use, so the gradients always add up.
ALWAYS_SUMMED = ("pp", "sharding", "dp")


class Sharing(NamedTuple):
    """Axes of one rank are left out."""

    copies: tuple[str, ...]  # the axes along which ranks hold the same values
    summed: tuple[str, ...]  # those of them over which the gradient is summed, in order
    spread: tuple[str, ...]  # the axes along which ranks hold different experts, and perhaps unequally many
    stages: tuple[int, ...]  # those that hold it, if there are several

    def is_first_copy(self, at: PerAxis) -> bool:
        """Is the rank `at` the one whose copy counts in the norm and is saved? Sharding ranks each count a stretch."""
        first = {"pp": self.stages[0]} if self.stages else {}
        return all(at[axis] == first.get(axis, 0) for axis in self.copies if axis != "sharding")


def sharing_of(
    spec: ParamSpec, degrees: PerAxis, stages: tuple[int, ...] = (), expert_axes: tuple[str, ...] = ()
) -> Sharing:
    """`stages` are those whose units declare the parameter, and `expert_axes` those that experts are spread over."""
    axes = [axis for axis in REDUCTION_ORDER if degrees[axis] > 1]
    spread = tuple(axis for axis in axes if spec.expert is not None and axis in expert_axes)
    differs_along = set(spread)
    if spec.axis is not None:
        differs_along.add(spec.over)
    if len(stages) < 2:
        differs_along.add("pp")
    copies = tuple(axis for axis in axes if axis not in differs_along)
    summed = tuple(axis for axis in copies if axis in ALWAYS_SUMMED or axis in spec.partial)
    return Sharing(copies, summed, spread, stages if "pp" in copies else ())
