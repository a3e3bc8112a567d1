"""A step's cross-entropies: what each target counts for in the loss, and which tokens it belongs to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpar.arrays import Array
from mpar.golden.passes import Rows
from mpar.golden.recording.reader import RecordedStep
from mpar.golden.recording.store import Json, Store
from mpar.golden.rules import Unjudged
from mpar.job.fit import divisors
from mpar.nn import IGNORE

# What transformers' models are given beside the tokens, and mpar follows or has no need of.
KNOWN_INPUTS = {"labels", "shift_labels", "num_items_in_batch", "attention_mask", "position_ids", "cache_position"}
KNOWN_INPUTS |= {"cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}
CLOSE = 2.0**-7  # as two weights are that differ only by their rounding, even in bfloat16


class Targets(NamedTuple):
    """Of one call of a cross-entropy, or of one pass."""

    targets: Array  # IGNORE for none
    weights: Array  # of each in the rank's loss; or None, if that was not measured
    losses: Array  # the script's, for each; or None


def calls_of(record: Json, store: Store, loss_scale: float = 1.0) -> list[Targets]:
    """Of one pass. There are none if any has soft targets or weighs the classes."""
    found = []
    for call in record["losses"]:
        targets, weights = store.get(call["targets"]), None
        if targets.dtype.kind not in "iu" or call["has_class_weights"]:
            return []
        has_target = targets != call["ignore_index"]
        if gradient := call.get("gradient", call.get("token_weights")):
            count = max(has_target.sum(), 1) if call.get("reduction") == "mean" else 1
            weights = store.get(gradient).astype(np.float64) * has_target / (count * loss_scale)
            has_target = weights != 0
        losses = np.where(has_target, store.get(call["token_losses"]), 0) if "token_losses" in call else None
        found.append(Targets(np.where(has_target, targets.astype(np.int64), IGNORE), weights, losses))
    return found


class Weighing:
    """How a step's loss weighs its targets, if that was measured and is as a mean or a sum would."""

    def __init__(self, step: RecordedStep, store: Store) -> None:
        by_rank = [
            [call for each in record["passes"] for call in calls_of(each, store, record["loss_scale"])]
            for record in step.by_rank
        ]
        calls = [call for own in by_rank for call in own]
        self.is_measured = bool(calls) and all(call.weights is not None for call in calls)
        self.total: float | None = None  # of the weights, on the average rank
        self.is_mean_of_means = False
        # Has the loss no other term? Format 1 has a word of its own on that.
        self.is_plain = bool(calls) and not any(record.get("has_other_terms") for record in step.by_rank)
        if not self.is_measured:
            return

        each = [call.weights[call.targets != IGNORE] for call in calls if call.weights.any()]
        total = sum(map(np.sum, each)) / sum(map(bool, by_rank))
        if total > 0 and all(map(_are_alike, each)) and (_are_alike([total, 1]) or not step.terms.has_several_heads):
            is_one_mean = _are_alike(np.concatenate(each))
            ratio = max(total, 1 / total)
            self.is_mean_of_means = not is_one_mean and _are_alike([ratio, round(ratio)])
            self.is_mean_of_means &= len(set(map(len, each))) > 1
            self.total = total if is_one_mean or self.is_mean_of_means else None
        loss = sum(record.get("loss", math.nan) / record["loss_scale"] for record in step.by_rank)
        terms = sum(math.nan if call.losses is None else np.sum(call.weights * call.losses) for call in calls)
        if "loss" in step.by_rank[0]:
            self.is_plain = math.isclose(loss, terms, rel_tol=1e-5)
        # Beside other terms, as in distillation, its weight may be any that no count of ranks or passes accounts for.
        if self.total and not self.is_plain and any(len(loss.terms) > 1 for loss in step.terms.losses):
            counts = (n for count in divisors(len(step.passes)) for n in (count, 1 / count))
            self.total = total if total > len(step.passes) or any(_are_alike([total, n]) for n in counts) else None


def _are_alike(numbers: Array) -> bool:
    return bool(np.ptp(numbers) <= CLOSE * np.max(numbers))


class Pass(NamedTuple):
    """As mpar's own model takes it."""

    rank: int
    rows: Rows  # their weights are None if those were not measured
    token_losses: Array  # the script's, as `rows.targets` lie; or None
    divisors: dict[str, int]  # counts that a script may divide by, in place of its targets'


def passes_of(step: RecordedStep, store: Store) -> list[Pass]:
    found, first = [], 0
    for rank in step.replicas:
        if not step.by_rank[rank]["passes"]:
            raise Unjudged("a rank has made no forward pass of a module")
        for record in step.by_rank[rank]["passes"]:
            rows, losses, counts = _pass(record, store, step.by_rank[rank]["loss_scale"])
            found.append(Pass(rank, rows._replace(first=first), losses, counts))
            first += len(rows.inputs)
    return found


def _pass(record: Json, store: Store, loss_scale: float) -> tuple[Rows, Array, dict[str, int]]:
    tokens, given = tokens_of(record, store)
    calls = calls_of(record, store, loss_scale)
    targets, weights, losses = laid_out(tokens, given, calls)
    for other, array in given.items():
        is_targets = array.shape == tokens.shape and (array == targets)[targets != IGNORE].all()
        if other not in KNOWN_INPUTS and not is_targets:
            raise Unjudged(f"its model is also given {other if other.isidentifier() else 'another tensor'}")

    is_real = given.get("attention_mask", np.ones(tokens.shape)).astype(bool)
    places = np.broadcast_to(given.get("position_ids", np.arange(tokens.shape[1])), tokens.shape)
    if is_real.shape != tokens.shape or np.sum(np.diff(is_real.astype(int), prepend=0) == 1, axis=1).max() > 1:
        raise Unjudged("its attention mask is more than padding at the ends")
    if (targets[~is_real] != IGNORE).any():
        raise Unjudged("it takes a loss at positions that its attention mask hides")

    # Each row's padding goes to its end.
    order = (np.arange(tokens.shape[1]) + is_real.argmax(axis=1)[:, None]) % tokens.shape[1]

    def moved(array: Array) -> Array:
        return None if array is None else np.take_along_axis(array, order, axis=1)

    is_plain = (moved(places) == np.arange(tokens.shape[1]))[moved(is_real)].all()
    if weights is not None:  # mpar's model has one for each row
        weights = weights.sum(axis=1) / np.maximum((targets != IGNORE).sum(axis=1), 1)
    rows = Rows(moved(tokens), moved(targets), is_real.sum(axis=1), None if is_plain else moved(places), weights)
    counts = {
        "positions, even those with no target": sum(call.targets.size for call in calls) or tokens.size,
        "labels, the first of each row among them": int(np.count_nonzero(given.get("labels", targets) != IGNORE)),
    }
    return rows, moved(losses), counts


def tokens_of(record: Json, store: Store) -> tuple[Array, Json]:
    """[batch, seq], and a pass's other inputs."""
    given = {name: store.get(entry) for name, entry in record["inputs"].items()}
    tokens = given.pop("input_ids" if "input_ids" in given else next(iter(given), ""), None)
    if tokens is None or tokens.ndim != 2 or tokens.dtype.kind not in "iu":
        raise Unjudged("its model is not given token ids as [batch, seq]")
    return tokens, given


def laid_out(tokens: Array, given: Json, calls: Sequence[Targets]) -> Targets:
    """As [batch, seq], each at the position that predicts it."""
    readings = []
    for way in (_by_rows, _by_columns, _by_time) if calls else ():
        by_field = zip(*calls, strict=True)
        arrays = [None if any(each is None for each in field) else way(field, len(tokens)) for field in by_field]
        if arrays[0] is not None and arrays[0].shape[1] in (tokens.shape[1], tokens.shape[1] - 1):
            readings.append(Targets(*(_padded(*pair, tokens) for pair in zip(arrays, (IGNORE, 0, 0), strict=True))))
    # The right one predicts the next tokens. If none does, one call is read as it most often lies.
    likely = [reading for reading in readings if are_ahead(tokens, reading.targets, 1)]
    if likely or (readings and len(calls) == 1):
        return (likely or readings)[0]

    # With no cross-entropy seen, an input may hold them. Only the gradients can then bear that out.
    for name, array in given.items():
        if array.shape == tokens.shape and array.dtype.kind == "i" and name != "position_ids":
            for targets in (np.where(array < 0, IGNORE, array), _padded(array[:, 1:], IGNORE, tokens)):
                if name == "shift_labels" or ((targets != IGNORE).any() and are_ahead(tokens, targets, 1)):
                    return Targets(targets, None, None)
    raise Unjudged("its targets are in no call of cross_entropy that has one for each position")


def _padded(array: Array, filler: int, tokens: Array) -> Array:
    """A script that shifts its labels has no target for the last position."""
    if array is None:
        return None
    return np.pad(array, ((0, 0), (0, tokens.shape[1] - array.shape[1])), constant_values=filler)


def _by_rows(pieces: Sequence[Array], batch: int) -> Array:
    flat = np.concatenate([piece.ravel() for piece in pieces])
    return None if flat.size % batch else flat.reshape(batch, -1)


def _by_columns(pieces: Sequence[Array], batch: int) -> Array:
    if any(piece.size % batch for piece in pieces):
        return None
    return np.concatenate([piece.reshape(batch, -1) for piece in pieces], axis=1)


def _by_time(pieces: Sequence[Array], batch: int) -> Array:
    flat = np.concatenate([piece.ravel() for piece in pieces])
    return None if flat.size % batch else flat.reshape(-1, batch).T


def are_ahead(tokens: Array, targets: Array, shift: int) -> bool:
    """Is each target the token so many places on?"""
    targets = targets[:, : tokens.shape[1] - shift]
    return bool(((targets == tokens[:, shift:]) | (targets == IGNORE)).all())


def predicts_next_tokens(rows: Rows) -> bool:
    """Within each row's own length."""
    is_last = np.arange(rows.inputs.shape[1]) >= rows.lengths[:, None] - 1
    return are_ahead(rows.inputs, np.where(is_last, IGNORE, rows.targets), 1)
