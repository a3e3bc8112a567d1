"""From a step's recorded passes to the micro-batches of mpar's own replay, and the ways to average their losses."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpar.arrays import Array
from mpar.golden.passes import Rows
from mpar.golden.recording.reader import Json, Step, Unjudged
from mpar.golden.recording.store import Store
from mpar.nn import IGNORE

# What transformers' models are given beside the tokens, and mpar follows or has no need of.
KNOWN_INPUTS = {"labels", "shift_labels", "num_items_in_batch", "attention_mask", "position_ids", "cache_position"}
KNOWN_INPUTS |= {"cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"}
MEANS = {
    "targets": None,  # one mean over the step's targets, as mpar's own
    "micro_batches": "its loss is a mean of means, over each rank's micro-batches",
    "ranks": "its loss is a mean of means, over the ranks",
    "accumulation": "its loss is a mean of means, over the accumulation steps",
    "samples": "its loss is a mean of means, over the samples",
    "labels": "its loss is divided by the count of labels, the first of each row among them",
    "positions": "its loss is divided by the count of positions, even those with no target",
    "sum": "its loss is a sum over the targets, and no mean",
}
BY_TARGETS = ", balance by targets"  # after a mean's name, if micro-batches' balance losses are not weighed equally


class Pass(NamedTuple):
    replica: int
    turn: int  # among the replica's passes
    rows: Rows  # with no weights yet
    token_losses: Array  # the script's, as `rows.targets` lie; or None
    labels: int
    positions: int
    smoothing: float


def replicas_of(step: Step) -> list[list[Json]]:
    """Each one's passes. Ranks with the very same inputs are one replica, as under tensor parallelism."""
    by_inputs = {json.dumps([each["inputs"] for each in record["passes"]]): record["passes"] for record in step.by_rank}
    return list(by_inputs.values())


def passes_of(step: Step, store: Store, vocab: int) -> list[Pass]:
    if any(each["is_random"] for each in step.passes):
        raise Unjudged("its forward pass draws random numbers, as dropout does, and mpar cannot draw the same")
    found, first = [], 0
    for replica, passes in enumerate(replicas_of(step)):
        if not passes:
            raise Unjudged("a rank has made no forward pass of a module")
        for turn, record in enumerate(passes):
            found.append(_pass(replica, turn, record, store, vocab))
            found[-1] = found[-1]._replace(rows=found[-1].rows._replace(first=first))
            first += len(found[-1].rows.inputs)
    return found


def _pass(replica: int, turn: int, record: Json, store: Store, vocab: int) -> Pass:
    given = {name: store.get(entry) for name, entry in record["inputs"].items()}
    name = "input_ids" if "input_ids" in given else next(iter(given), "")
    tokens = given.pop(name, None)
    if tokens is None or tokens.ndim != 2 or tokens.dtype.kind not in "iu":
        raise Unjudged("its model is not given token ids as [batch, seq]")
    targets, losses, positions = _targets(tokens, given, record["losses"], store)
    if max(tokens.max(), targets.max()) >= vocab:
        raise Unjudged(f"it has token ids beyond the model's vocabulary of {vocab}")
    for other, array in given.items():
        is_targets = array.shape == tokens.shape and (array == targets)[targets != IGNORE].all()
        if other not in KNOWN_INPUTS and not is_targets:
            raise Unjudged(f"its model is also given {other if other.isidentifier() else 'another tensor'}")
    if any(loss["has_class_weights"] for loss in record["losses"]):
        raise Unjudged("its cross-entropy weighs the classes")

    is_real = given.get("attention_mask", np.ones(tokens.shape)).astype(bool)
    places = np.broadcast_to(given.get("position_ids", np.arange(tokens.shape[1])), tokens.shape)
    if is_real.shape != tokens.shape or np.sum(np.diff(is_real.astype(int), prepend=0) == 1, axis=1).max() > 1:
        raise Unjudged("its attention mask is more than padding at the ends")
    if (targets[~is_real] != IGNORE).any():
        raise Unjudged("it takes a loss at positions that its attention mask hides")

    # Each row's padding goes to its end.
    order = (np.arange(tokens.shape[1]) + is_real.argmax(axis=1)[:, None]) % tokens.shape[1]

    def moved(array: Array) -> Array:
        return np.take_along_axis(array, order, axis=1)

    is_plain = (moved(places) == np.arange(tokens.shape[1]))[moved(is_real)].all()
    rows = Rows(moved(tokens), moved(targets), is_real.sum(axis=1), None if is_plain else moved(places), None)
    labels = int(np.count_nonzero(given.get("labels", targets) != IGNORE))
    smoothing = max((loss["smoothing"] for loss in record["losses"]), default=0.0)
    if losses is not None:
        has_target = targets != IGNORE
        losses = moved(losses * has_target)
    return Pass(replica, turn, rows, losses, labels, positions, smoothing)


def _targets(tokens: Array, given: Json, calls: Sequence[Json], store: Store) -> tuple[Array, Array, int]:
    """[batch, seq], each at the position that predicts it; the script's loss for each; and its count of positions."""
    batch, length = tokens.shape
    pieces = [store.get(call["targets"]) for call in calls]
    if pieces and all(piece.dtype.kind in "iu" for piece in pieces):
        pieces = [np.where(p == call["ignore_index"], IGNORE, p) for p, call in zip(pieces, calls, strict=True)]
        if all("token_weights" in call for call in calls):
            weights = [store.get(call["token_weights"]) for call in calls]
            pieces = [np.where(weight == 0, IGNORE, piece) for piece, weight in zip(pieces, weights, strict=True)]
        readings = [(way, way(pieces, batch, length)) for way in (_by_rows, _by_columns, _by_time)]
        readings = [(way, targets) for way, targets in readings if targets is not None]
        # The right one predicts the next tokens. If none does, one call is read as it most often lies.
        likely = [(way, targets) for way, targets in readings if _are_next_tokens(tokens, targets)]
        for way, targets in likely or (readings if len(calls) == 1 else []):
            laid_out = {
                key: way([store.get(call[key]) for call in calls], batch, length)
                for key in ("token_losses", "token_weights")
                if all(key in call for call in calls)
            }
            for weights_of_row, has_target in zip(laid_out.get("token_weights", ()), targets != IGNORE, strict=False):
                if len(set(weights_of_row[has_target])) > 1:
                    raise Unjudged("its loss weighs one sample's tokens unequally")
            return targets, laid_out.get("token_losses"), sum(piece.size for piece in pieces)
    if "shift_labels" in given and given["shift_labels"].shape == tokens.shape:
        return given["shift_labels"], None, tokens.size
    if "labels" in given and given["labels"].shape == tokens.shape:
        targets = _padded(given["labels"][:, 1:], length)
        if _are_next_tokens(tokens, targets):
            return targets, None, tokens.size - batch
    for array in given.values():
        if array.shape == tokens.shape and array.dtype.kind == "i":
            targets = np.where(array < 0, IGNORE, array)
            if (targets != IGNORE).any() and _are_next_tokens(tokens, targets):
                return targets, None, tokens.size
    raise Unjudged("its targets were not seen: they are in no call of cross_entropy that has one for each position")


def _padded(array: Array, length: int) -> Array:
    """A script that shifts its labels has no target for the last position."""
    if array.shape[1] not in (length, length - 1):
        return None
    return np.pad(array, ((0, 0), (0, length - array.shape[1])), constant_values=IGNORE)


def _by_rows(pieces: Sequence[Array], batch: int, length: int) -> Array:
    flat = np.concatenate([piece.ravel() for piece in pieces])
    return None if flat.size % batch else _padded(flat.reshape(batch, -1), length)


def _by_columns(pieces: Sequence[Array], batch: int, length: int) -> Array:
    if any(piece.size % batch for piece in pieces):
        return None
    return _padded(np.concatenate([piece.reshape(batch, -1) for piece in pieces], axis=1), length)


def _by_time(pieces: Sequence[Array], batch: int, length: int) -> Array:
    flat = np.concatenate([piece.ravel() for piece in pieces])
    return None if flat.size % batch else _padded(flat.reshape(-1, batch).T, length)


def _are_next_tokens(tokens: Array, targets: Array) -> bool:
    return bool(((targets[:, :-1] == tokens[:, 1:]) | (targets[:, :-1] == IGNORE)).all())


def predicts_next_tokens(passes: Sequence[Pass]) -> bool:
    """Within each row's own length, and its documents."""
    return all(_are_next_tokens(each.rows.inputs, _without_ends(each.rows)) for each in passes)


def _without_ends(rows: Rows) -> Array:
    return np.where(np.arange(rows.inputs.shape[1]) >= rows.lengths[:, None] - 1, IGNORE, rows.targets)


def weighed(passes: Sequence[Pass], mean: str, has_balance: bool) -> list[Rows]:
    """With each row's weight under one of MEANS."""
    batch = []
    for each in passes:
        weights = np.ones(len(each.rows.inputs)) / np.maximum(_divisor(each, passes, mean.removesuffix(BY_TARGETS)), 1)
        share = _count([each]) / max(_count(passes), 1) if mean.endswith(BY_TARGETS) else 1 / len(passes)
        batch.append(each.rows._replace(weights=weights, pooled=share * has_balance))
    return batch


def _count(passes: Sequence[Pass]) -> int:
    return sum(int((each.rows.targets != IGNORE).sum()) for each in passes)


def _divisor(own: Pass, passes: Sequence[Pass], mean: str) -> Array:
    """Of the losses in one pass: a number, or one for each row."""
    if mean == "micro_batches":
        return _count([own]) * len(passes)
    if mean == "ranks":
        return _count([each for each in passes if each.replica == own.replica]) * (passes[-1].replica + 1)
    if mean == "accumulation":
        return _count([each for each in passes if each.turn == own.turn]) * len({each.turn for each in passes})
    if mean == "samples":
        return (own.rows.targets != IGNORE).sum(axis=1) * sum(len(each.rows.inputs) for each in passes)
    if mean == "labels":
        return sum(each.labels for each in passes)
    if mean == "positions":
        return sum(each.positions for each in passes)
    return 1 if mean == "sum" else _count(passes)
