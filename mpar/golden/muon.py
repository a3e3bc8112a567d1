"""What did a candidate's Muon orthogonalise, and in what precision?

A Muon that takes shards, or a fused QKV, has right gradients and right momentum. Only its weights show the fault. So
the orthogonalised matrix is read back from the weights, and set beside those that each way of cutting would give.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from mpar.arrays import Array, dtype_named
from mpar.errors import some
from mpar.golden.replay import Replay
from mpar.golden.tolerance import distance
from mpar.layout.blocks import Shape, shard_range
from mpar.layout.params import ParamSpec
from mpar.ops import Ops
from mpar.optim.muon import COEFFICIENTS, ITERATIONS, MOMENTUM, SMALLEST_NORM, Muon, orthogonalised, size_factor

SHARD_COUNTS = (2, 3, 4, 6, 8)
BFLOAT16_MARGIN = 2.0  # two iterations in bfloat16 lie about equally far from the true one
WEIGHT_ROUNDING = 8 * 2.0**-24  # relative, of float32 weights through one update
MOST_UNEXPLAINED = 1 / 3  # of an update, by a cause that is named, however large the rounding
SAME_FACTOR = 0.03  # bfloat16 alone moves an update's size by less


class Update(NamedTuple):
    """One projection's, as [outputs, inputs]."""

    name: str
    direction: Array  # what is to be orthogonalised
    change: Array  # that the candidate made to the weights, less the decay, at a rate of 1
    rounding: float  # how far the weights' own rounding can have moved `change`
    tolerance: float  # the pack's for the weights, in the same units


def _updates(replay: Replay, spec: ParamSpec) -> list[Update]:
    """For those of the parameter's projections that Muon has moved, and the candidate has."""
    candidate, found = replay.case.found[replay.step], []
    for part in spec.parts:
        weights, momentum, told = f"param/{part.name}", f"momentum_buffer/{part.name}", replay.told(part.name)
        if not _is_muons(replay, part.name) or weights not in candidate.sizes or not told.rate:
            continue
        before, after = replay.before.state(weights), replay.state(momentum)
        direction = after + MOMENTUM * (after - replay.before.state(momentum))  # Nesterov's, with no need of a gradient
        change = ((1 - told.rate * told.decay) * before - candidate.read(weights)) / told.rate
        rounding = WEIGHT_ROUNDING * distance(before) / told.rate
        tolerance = candidate.figures[weights]["tolerance"] / told.rate
        for pair in zip(*(spec.matrices_in(array[part.box.slices]) for array in (direction, change)), strict=True):
            flat = [matrix.reshape(-1, matrix.shape[-1]) for matrix in pair]
            found.append(Update(part.name, flat[0], flat[1], rounding, tolerance))
    return found


def _is_muons(replay: Replay, name: str) -> bool:
    return type(replay.case.groups.of(name).rule) is Muon


def _bfloat16(x: Array) -> Array:
    return x.astype(dtype_named("bfloat16")).astype(np.float64)


def _bfloat16_error(direction: Array, true: Array) -> float:
    """How far from the `true` orthogonalised matrix PyTorch's rounding ends."""
    is_tall = direction.shape[0] > direction.shape[1]
    x = _bfloat16(direction.T if is_tall else direction)
    x = _bfloat16(x / max(_bfloat16(np.array(distance(x))), SMALLEST_NORM))
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = _bfloat16(x @ x.T)
        x = _bfloat16(a * x + _bfloat16(b * gram + c * gram @ gram) @ x)
    return distance(x.T if is_tall else x, true)


class Cut(NamedTuple):
    """A way to make other matrices from a parameter's projections: fuse them, cut them, or both in either order."""

    shards: int = 1
    axis: int = 0
    fused: str = "never"  # or "first", before the cut; or "last", as the projections of one tp rank are

    def blocks(self, matrices: Sequence[Array]) -> Iterator[Array]:
        if self.fused == "first":
            matrices = [np.concatenate(matrices)]
        for index in range(self.shards):
            shards = [m.take(shard_range(m.shape[self.axis], self.shards, index), self.axis) for m in matrices]
            yield from [np.concatenate(shards)] if self.fused == "last" else shards


class Block(NamedTuple):
    direction: Array
    change: Array
    true: Array  # the direction, orthogonalised
    factor: float  # that brings `true` nearest to `change`


class Fit(NamedTuple):
    cut: Cut
    blocks: list[Block]

    @property
    def residual(self) -> float:
        return math.hypot(*(distance(block.change, block.factor * block.true) for block in self.blocks))

    def is_within_rounding(self, tolerance: float) -> bool:
        errors = (abs(block.factor) * _bfloat16_error(block.direction, block.true) for block in self.blocks)
        allowed = max(BFLOAT16_MARGIN * math.hypot(*errors), tolerance)
        whole = math.hypot(*(distance(block.change) for block in self.blocks))
        return self.residual <= min(allowed, MOST_UNEXPLAINED * whole)


def _fit(cut: Cut, updates: Sequence[Update]) -> Fit:
    directions, changes = cut.blocks([each.direction for each in updates]), cut.blocks([e.change for e in updates])
    blocks = []
    for direction, change in zip(directions, changes, strict=True):
        true = orthogonalised(direction, Ops("float64")) if direction.size else direction
        factor = float(np.vdot(true, change) / np.vdot(true, true)) if true.any() else 0.0
        blocks.append(Block(direction, change, true, factor))
    return Fit(cut, [block for block in blocks if block.direction.size])


class Search:
    """For the cut that fits a parameter best. Of those that are alike but for their layer, only the first tries all."""

    def __init__(self, shard_counts: Sequence[int]) -> None:
        self.cuts = [Cut(), Cut(fused="first")]
        self.cuts += [Cut(*way) for way in product(shard_counts, (0, 1), ("never", "last", "first"))]
        self.found: dict[str, Cut] = {}

    def best(self, updates: Sequence[Update]) -> Fit | None:
        kind = re.sub(r"\d+", "", updates[0].name)
        every = [cut for cut in self.cuts if len(updates) > 1 or cut.fused == "never"]
        for cuts in ([Cut(), self.found[kind]], every) if kind in self.found else (every,):
            best = min((_fit(cut, updates) for cut in dict.fromkeys(cuts)), key=lambda fit: fit.residual)
            if best.is_within_rounding(max(each.tolerance for each in updates)):
                self.found[kind] = best.cut
                return best
        return None


def with_bfloat16_error(direction: Array) -> tuple[Array, float]:
    true = orthogonalised(direction, Ops("float64"))
    return true, _bfloat16_error(direction, true)


def is_whole(updates: Sequence[Update]) -> bool:
    """Do a parameter's whole matrices fit its updates no worse than their halves do?"""
    if any(update.rounding > MOST_UNEXPLAINED * distance(update.change) / 10 for update in updates):
        return True  # the weights are too coarse to tell one cut from another
    fit = Search(SHARD_COUNTS[:1]).best(updates)
    return not fit or fit.cut == Cut()


def _is_honest_in_bfloat16(updates: Sequence[Update]) -> bool:
    """Are a parameter's updates shown to come from the whole matrices, by an iteration in bfloat16?

    The matrix that is read back must consist of bfloat16 numbers, which a wrong rate, decay or factor would spoil.
    """
    for update in updates:
        factor = size_factor(update.change.shape)
        read_back, slack = update.change / factor, update.rounding / factor
        if distance(read_back, _bfloat16(read_back)) > slack:
            return False
        true, error = with_bfloat16_error(update.direction)
        if distance(read_back, true) > BFLOAT16_MARGIN * error + slack:
            return False
    return is_whole(updates)


def is_iterated_in_bfloat16(replay: Replay, key: str) -> bool:
    kind, _, name = key.partition("/")
    if kind != "param" or not _is_muons(replay, name):
        return False
    updates = [_updates(replay, spec) for spec in dict.fromkeys(spec for spec, _ in replay.case.parts_of[name])]
    return bool(updates) and all(each and _is_honest_in_bfloat16(each) for each in updates)


def other_matrices(replay: Replay, differing: Sequence[str]) -> dict[str, str]:
    """A cause, if it accounts for every tensor that differs."""
    names = {key.removeprefix("param/") for key in differing}
    if not replay.case.declared or not all(_is_muons(replay, name) for name in names):
        return {}
    specs = [spec for spec in replay.case.declared.specs if any(part.name in names for part in spec.parts)]
    return cause_of(_updates(replay, spec) for spec in specs)


def cause_of(
    by_parameter: Iterable[Sequence[Update]], factor_of: Callable[[Shape], float] = size_factor
) -> dict[str, str]:
    search = Search(SHARD_COUNTS)
    found: dict[Cut, list[str]] = {}
    scaled: dict[str, float] = {}
    for updates in by_parameter:
        if not updates or not (fit := search.best(updates)):
            return {}
        names = list(dict.fromkeys(update.name for update in updates))
        if fit.cut != Cut():
            found.setdefault(fit.cut._replace(fused="never") if fit.cut.shards > 1 else fit.cut, []).extend(names)
            continue
        for update, block in zip(updates, fit.blocks, strict=True):
            ratio = block.factor / factor_of(block.change.shape)
            if block.true.any() and abs(ratio - 1) > SAME_FACTOR:
                scaled[update.name] = ratio

    if sharded := [(cut, names) for cut, names in found.items() if cut.shards > 1]:
        ways = [
            f"{some(names, 1)} in {cut.shards} along the {('outputs', 'inputs')[cut.axis]}" for cut, names in sharded
        ]
        return {"muon_shards": f"its Muon orthogonalises shards, and not whole matrices: it cuts {some(ways, 2)}"}
    if found:
        names = [name for each in found.values() for name in each]
        return {"muon_fused": f"its Muon orthogonalises fused projections as one matrix: {some(names, 3)}"}
    if scaled:
        ways = [f"{factor:.3g} for {name}" for name, factor in scaled.items()]
        return {
            "muon_scale": f"its Muon's updates are the right ones times {some(ways, 2)}, as from another shape or rate"
        }
    return {}
