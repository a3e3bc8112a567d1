"""What did a candidate's Muon orthogonalise, and in what precision?

A Muon that takes shards, or a fused QKV, has right gradients and right momentum. Only its weights show the fault. So
the orthogonalised matrix is read back from the weights, and set beside those that each way of cutting would give.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from mpar.arrays import Array, dtype_named
from mpar.errors import some
from mpar.golden.replay import Replay
from mpar.golden.rules import muons_direction, rounding
from mpar.golden.tolerance import distance
from mpar.layout.blocks import shard_range
from mpar.ops import Ops
from mpar.optim.muon import COEFFICIENTS, ITERATIONS, SMALLEST_NORM, orthogonalised

SHARD_COUNTS = (2, 3, 4, 6, 8)
BFLOAT16_MARGIN = 2.0  # two iterations in bfloat16 lie about equally far from the true one
MOST_UNEXPLAINED = 1 / 3  # of an update, by a cause that is named, however large the rounding
SAME_FACTOR = 0.03  # bfloat16 alone moves an update's size by less


class Moved(NamedTuple):
    """One projection's update, as [outputs, inputs]."""

    name: str
    direction: Array  # what is to be orthogonalised
    change: Array  # that the candidate made to the weights, less the decay, at a rate of 1
    factor: float  # that the orthogonalised direction should have
    rounding: float  # how far the weights' own rounding can have moved `change`
    tolerance: float  # of the weights, in the same units


def _moves(replay: Replay, names: Collection[str]) -> Iterator[list[Moved]]:
    """For each parameter that has any of these weights: those of its projections that Muon has moved."""
    settings = replay.step.settings
    for spec in dict.fromkeys(spec for name in names for spec, _ in settings[name].parts):
        found = []
        for part in spec.parts:
            key = f"param/{part.name}"
            if part.name not in settings or not replay.step.has(key):
                continue
            update = replay.update(part.name)
            setting, before = update.setting, update.before("param")
            if not setting.is_muon or not setting.rate:
                continue
            change = (setting.kept * before - replay.step.wide(key)) / setting.rate
            slack = rounding(update.roundoff("param"), before) / setting.rate
            tolerance = replay.expected(key).tolerance / setting.rate
            matrices = (spec.matrices_in(array[part.box.slices]) for array in (muons_direction(update), change))
            for pair in zip(*matrices, strict=True):
                toward, made = (matrix.reshape(-1, matrix.shape[-1]) for matrix in pair)
                found.append(Moved(part.name, toward, made, setting.muons_factor(made.shape), slack, tolerance))
        yield found


def _are_muons(replay: Replay, keys: Collection[str]) -> bool:
    muons = {f"param/{name}" for name, setting in replay.step.settings.items() if setting.is_muon}
    return muons.issuperset(keys)


def _bfloat16(x: Array) -> Array:
    return x.astype(dtype_named("bfloat16")).astype(np.float64)


def _bfloat16_error(direction: Array, true: Array) -> float:
    """How far from the `true` orthogonalised matrix an iteration in bfloat16 ends.

    PyTorch's rounds once for each product with its sum. One that is written by hand rounds after every operation.
    """
    is_tall = direction.shape[0] > direction.shape[1]
    start = _bfloat16(direction.T if is_tall else direction)
    start = _bfloat16(start / max(_bfloat16(np.array(distance(start))), SMALLEST_NORM))
    a, b, c = COEFFICIENTS
    errors = []
    for term in (np.asarray, _bfloat16):
        x = start
        for _ in range(ITERATIONS):
            gram = _bfloat16(x @ x.T)
            polynomial = _bfloat16(term(b * gram) + term(term(c * gram) @ gram))
            x = _bfloat16(term(a * x) + term(polynomial @ x))
        errors.append(distance(x.T if is_tall else x, true))
    return max(errors)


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
    """One matrix that a cut gives."""

    direction: Array
    change: Array
    true: Array  # the direction, orthogonalised
    factor: float  # that brings `true` nearest to `change`


class Fit(NamedTuple):
    """How well a cut explains a parameter's update."""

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


def _fit(cut: Cut, updates: Sequence[Moved]) -> Fit:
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

    def best(self, updates: Sequence[Moved]) -> Fit | None:
        kind = re.sub(r"\d+", "", updates[0].name)
        every = [cut for cut in self.cuts if len(updates) > 1 or cut.fused == "never"]
        for cuts in ([Cut(), self.found[kind]], every) if kind in self.found else (every,):
            best = min((_fit(cut, updates) for cut in dict.fromkeys(cuts)), key=lambda fit: fit.residual)
            if best.is_within_rounding(max(each.tolerance for each in updates)):
                self.found[kind] = best.cut
                return best
        return None


def _is_honest_in_bfloat16(updates: Sequence[Moved]) -> bool:
    """Are a parameter's updates shown to come from the whole matrices, by an iteration in bfloat16?

    The matrix that is read back must consist of bfloat16 numbers, which a wrong rate, decay or factor would spoil.
    """
    for update in updates:
        read_back, slack = update.change / update.factor, update.rounding / update.factor
        if distance(read_back, _bfloat16(read_back)) > slack:
            return False
        true = orthogonalised(update.direction, Ops("float64"))
        if distance(read_back, true) > BFLOAT16_MARGIN * _bfloat16_error(update.direction, true) + slack:
            return False
    if any(update.rounding > MOST_UNEXPLAINED * distance(update.change) / 10 for update in updates):
        return True  # the weights are too coarse to tell one cut from another
    fit = Search(SHARD_COUNTS[:1]).best(updates)  # the whole matrices must fit no worse than their halves
    return not fit or fit.cut == Cut()


def is_iterated_in_bfloat16(replay: Replay, key: str) -> bool:
    names = [key.removeprefix("param/")]
    return _are_muons(replay, [key]) and all(each and _is_honest_in_bfloat16(each) for each in _moves(replay, names))


def other_matrices(replay: Replay, differing: Sequence[str]) -> dict[str, str]:
    """A cause, if it accounts for every tensor that differs."""
    if not _are_muons(replay, differing):
        return {}
    search = Search(SHARD_COUNTS)
    found: dict[Cut, list[str]] = {}
    scaled: dict[str, float] = {}
    for updates in _moves(replay, [key.removeprefix("param/") for key in differing]):
        if not updates or not (fit := search.best(updates)):
            return {}
        names = list(dict.fromkeys(update.name for update in updates))
        if fit.cut != Cut():
            found.setdefault(fit.cut._replace(fused="never") if fit.cut.shards > 1 else fit.cut, []).extend(names)
            continue
        for update, block in zip(updates, fit.blocks, strict=True):
            ratio = block.factor / update.factor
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
