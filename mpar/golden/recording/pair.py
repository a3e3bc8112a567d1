"""For a model that mpar lacks: the same script's recording on one process is the reference for its parallel one.

The tolerances come from the float64 copy that has taken the same steps beside that one process.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array
from mpar.errors import UsageError, some
from mpar.golden.passes import Computed
from mpar.golden.recipe import Recipe
from mpar.golden.recording.batches import replicas_of
from mpar.golden.recording.gradients import RecordedCase
from mpar.golden.recording.reader import Json, Recording, Unjudged
from mpar.golden.recording.update import FLOAT32, Check
from mpar.golden.tolerance import MARGINS, distance

NO_PART_OF_AN_UPDATE = ("names", "foreach", "fused", "capturable", "differentiable", "initial_lr")
COARSE, COARSE_MARGIN = 2.0**-10, 2.0  # an update with such relative errors is in 16 bits, where they vary little
FEW = 1e-3  # of a weight's elements, whose update rounding may have turned round


class PairCase(RecordedCase):
    reference = "the one process's"

    def __init__(self, one: Recording, many: Recording, dtype: str) -> None:
        super().__init__(many, dtype)
        self.one = one

    def check_that_they_are_alike(self) -> None:
        one, many = self.one, self.recording
        if one.ranks != 1:
            raise UsageError(f"{one.folder} has {one.ranks} ranks; give the recording of one process first")
        if other := [name for name in one.shapes | many.shapes if one.shapes.get(name) != many.shapes.get(name)]:
            raise UsageError(f"the two recordings are of different models: they differ in {some(other, 3)}")
        keys = [f"before/{name}" for name in one.shapes]
        if other := [key[7:] for key in keys if not np.array_equal(one.steps[1].read(key), many.steps[1].read(key))]:
            raise UsageError(f"the two recordings start from different weights, such as {other[0]}; give both one seed")
        for step in one.steps.keys() & many.steps.keys():
            ways = (many.steps[step].passes, [each for passes in replicas_of(many.steps[step]) for each in passes])
            if not any(
                _samples(one, one.steps[step].passes, axis) == _samples(many, p, axis) for p in ways for axis in (0, 1)
            ):
                raise UsageError(
                    f"the two recordings have different samples in step {step}. "
                    "The one process must take, in each step, all that the ranks take between them"
                )
        if any(each["is_random"] for recording in (one, many) for each in recording.steps[1].passes):
            raise Unjudged("its forward pass draws random numbers, as dropout does, and the two runs draw other ones")
        if SIGNIFICANT_BITS[many.dtype] < min(SIGNIFICANT_BITS[one.dtype], SIGNIFICANT_BITS["float32"]):
            raise UsageError(f"{many.folder} is in {many.dtype}, so record the one process in that type too")

    def samples(self, step: int) -> int:
        return _samples(self.one, self.one.steps[step].passes, axis=0).total()

    def computed(self, recipe: Recipe, step: int) -> Computed:
        return Computed(self.one.steps[step].read, self.trained(step))

    def _rounding(self, step: int) -> dict[str, float]:
        """The copy's errors. They grow with the weights' distance at the start, and the two runs' may be larger."""
        if step not in self.one.steps:
            raise Unjudged(f"the one process has only {len(self.one.steps)} step(s)")
        record = self.one.steps[step].by_rank[0]
        if not record["rounding"]:
            reasons = (each.by_rank[0].get("no_twin") for each in self.one.steps.values())
            raise Unjudged(f"the one process's rounding could not be measured: {next(filter(None, reasons), '')}")
        keys, one, many = (
            [f"before/{name}" for name in self.one.shapes],
            self.one.steps[step],
            self.recording.steps[step],
        )
        apart = math.hypot(*(distance(one.read(key), many.read(key)) for key in keys))
        growth = max(1.0, apart / record["drift"]) if record["drift"] else 1.0
        return {key: error * growth for key, error in record["rounding"].items()}

    def figures(self, step: int) -> dict[str, dict[str, float]]:
        errors, figures = self._rounding(step), {}
        for key in (f"grad/{name}" for name in self.trained(step)):
            grad = self.one.steps[step].read(key)
            figures[key] = {"norm": distance(grad), "size": grad.size, "error": errors.get(key, 0.0)}
        return figures

    def other_setting(self, step: int, name: str) -> str | None:
        """In words, if the two runs were to update a weight differently."""
        one, many = self.one.steps[step].settings.get(name), self.recording.steps[step].settings.get(name)
        if not one or not many:
            return None if one is many else f"only one of the two runs updates {name}"
        for key in one.group:
            matters = key in many.group and key not in NO_PART_OF_AN_UPDATE
            if matters and one.group[key] != many.group[key]:
                return f"its {key} for {name} is {many.group[key]}, where the one process's is {one.group[key]}"
        return None

    def weight_checks(self, step: int, names: Sequence[str]) -> Iterator[Check]:
        """For an optimizer whose formula mpar lacks: each weight must move as the one process's does."""
        errors, one, many = self._rounding(step), self.one.steps[step], self.recording.steps[step]
        if not all(f"param/{name}" in errors for name in names):
            raise Unjudged(f"its rounding could not be measured: {one.by_rank[0].get('no_twin')}")
        sizes = {name: distance(one.read(f"param/{name}"), one.read(f"before/{name}")) for name in names}
        typical = statistics.median([errors[f"param/{n}"] / sizes[n] for n in names if sizes[n]] or [0.0])
        for name in names:
            key, expected = f"param/{name}", one.read(f"param/{name}")
            error = max(errors[key], typical * sizes[name], max(one.roundoff(key), FLOAT32) * distance(expected))
            margin = (
                COARSE_MARGIN if error > COARSE * sizes[name] + 4 * FLOAT32 * distance(expected) else MARGINS["float32"]
            )
            # A rule that takes a sign turns a whole step round where rounding turns a gradient that is near zero.
            found, few = many.read(key), 2 + int(FEW * expected.size)
            largest: Array = np.argsort(abs(found - expected), axis=None)[-few:] if expected.size > 4 * few else []
            expected.flat[largest] = found.flat[largest]
            yield Check(key, expected, margin * error)

    def has_uneven_targets(self, step: int) -> bool:
        counts = {_targets(self.recording, each) for each in self.recording.steps[step].passes}
        return len(counts) > 1


def _targets(recording: Recording, record: Json) -> int:
    return sum(int((recording.store.get(call["targets"]) != call["ignore_index"]).sum()) for call in record["losses"])


def _samples(recording: Recording, passes: Sequence[Json], axis: int) -> Counter[bytes]:
    """The rows of each pass's first input, without their padding. `axis` is the batch's."""
    found, read = Counter[bytes](), recording.store.get
    for each in passes:
        inputs = each["inputs"]
        if not inputs:
            continue
        first: Array = np.atleast_2d(read(inputs.get("input_ids") or next(iter(inputs.values()))))
        mask = read(inputs["attention_mask"]) if "attention_mask" in inputs else None
        if mask is not None and mask.shape == first.shape:
            found.update(row[is_real != 0].tobytes() for row, is_real in zip(first, mask, strict=True))
        else:
            found.update(row.tobytes() for row in np.moveaxis(first, axis, 0))
    return found
