"""What a recording shows with no reference at all: faults, and habits that are usually faults.

A habit is a doubt. It makes the verdict incomplete until the user mends it, or waives it by its name.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, pairwise

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS
from mpar.errors import some
from mpar.golden.form import Fault
from mpar.golden.recording.losses import Weighing, are_ahead, calls_of, laid_out, tokens_of
from mpar.golden.recording.ranks import samples_of
from mpar.golden.recording.reader import RecordedStep, Recording
from mpar.golden.rules import FLOAT32, Unjudged
from mpar.golden.tolerance import distance
from mpar.nn import IGNORE

DOUBTS = (
    *("forward", "gradients", "clip", "update"),  # links that were not checked
    *("shifted_labels", "same_batch", "mean_of_means", "loss_scale", "detach", "lost_tie", "shards"),
    *("no_optimizer", "never_moves", "huge_weights", "edits", "carried_over", "split_clip"),
    *("no_backward", "stray_backward", "unreduced_gradient", "gradient_precision", "state_lost"),
)
COPIES_ROUNDOFFS = 64  # of float32, by which copies may differ; or one of a narrower type
STATE_KINDS = ("exp_avg", "momentum_buffer")
HUGE = 1e8  # in a weight
FEWEST_TARGETS = 8  # for a shift not to be chance


def gaps(step: RecordedStep, *kinds: str) -> Iterator[tuple[str, float, float, list[int]]]:
    """As for `Case.replicas`."""
    for key in (key for kind in kinds for key in step.unlike(kind)):
        gap, first, second = step.pieces.gaps[key]
        roundoff = max(step.roundoff(key), COPIES_ROUNDOFFS * FLOAT32)
        yield key, gap, roundoff * distance(step.read(key)), [first, second]


def _drifted(step: RecordedStep, kind: str) -> list[str]:
    return [key.partition("/")[2] for key, gap, tolerance, _ in gaps(step, kind) if gap > tolerance]


def faults(recording: Recording, number: int) -> Iterator[Fault]:
    step, before = recording.steps[number], recording.steps.get(number - 1)

    def fault(kind: str, names: list[str], cause: str, words: str, link: str = "gradients") -> Iterator[Fault]:
        """If there are any such weights."""
        return (Fault(link, f"{kind}/{name}", cause, words.replace("NAMES", some(names, 2))) for name in names[:1])

    words = "the ranks start the step with different copies of NAMES"
    yield from fault("before", _drifted(step, "before"), "replicas", words, "batch")
    for kind, what in (("before", "the weight"), ("grad", "the gradient of")):
        names = [name for name in step.trained if not np.isfinite(step.read(f"{kind}/{name}")).all()]
        yield from fault(kind, names, "not_finite", f"{what} NAMES has an infinity or a NaN", "batch")

    if not any(each.read(f"grad/{name}").any() for each in recording.steps.values() for name in each.trained):
        yield from fault("grad", step.trained, "gradient_scale", "its gradients are all zero, so it learns nothing")
    words = "each step's gradients are added to the last one's: no zero_grad"
    kept = [name for name in step.carried if before and name in before.settings]
    yield from fault("grad", kept, "no_zero_grad", words)
    if recording.loses_passes:
        record = step.by_rank[0]
        cleared, count = sum(each["is_cleared"] for each in record["passes"]), len(record["passes"])
        if cleared == count:
            words = "its gradients are cleared before the optimizer's step"
            yield from fault("used", step.trained[::-1], "not_updated", words, "batch")
        words = f"it clears its gradients after {cleared} of its {count} micro-batches, which so add nothing"
        yield from fault("grad", step.trained, "lost_micro_batch", words)
    for record in step.by_rank:
        for call in record["clips"]:
            if call["passes"] < len(record["passes"]) and (call["norm"] or 0) > call["limit"]:
                count = len(record["passes"])
                words = f"it clips after micro-batch {call['passes']} of {count}, and not once for the step"
                yield from fault("grad", step.trained, "clip_each_micro_batch", words)

    if not step.is_reduced_late:
        words = "each rank still has its own gradient of NAMES at the update"
        words += "; if that is local SGD, add --allow unreduced_gradient" * recording.may_train_apart
        if step.clip.calls and not _drifted(step, "param"):
            words = "it clips before the reduction, so each rank goes by the norm of its own gradient alone"
        yield from fault("grad", _drifted(step, "grad"), "unreduced_gradient", words)
    for kind in STATE_KINDS:
        had = [name for name in step.settings if before and before.has(f"{kind}/{name}") and step.has(f"{kind}/{name}")]
        lost = [name for name in had if not step.has(f"before_{kind}/{name}") and name not in step.handed_over]
        words = f"its optimizer's state is zero again at step {number}, as when a resume loses it"
        yield from fault(kind, lost, "state_lost", words, "update")


def doubts(recording: Recording) -> Iterator[tuple[str, str]]:
    """Each with its name."""
    steps = list(recording.steps.values())
    first, last = steps[0], steps[-1]
    for shift, words in ((0, "its input itself: they are never shifted"), (2, "two tokens on: they are shifted twice")):
        if _has_targets_ahead(recording, shift):
            yield "shifted_labels", f"each of its labels is {words}"
    for one, other in combinations(range(recording.ranks), 2):
        records = [(step.by_rank[one], step.by_rank[other]) for step in steps]
        is_same = all(samples_of(a) == samples_of(b) and "file" in samples_of(a) for a, b in records)
        if is_same and other not in recording.partners[one]:
            yield "same_batch", f"ranks {one} and {other} take the very same samples in every step; is there a sampler?"
            break
    if any(Weighing(step, recording.store).is_mean_of_means for step in steps):
        yield "mean_of_means", MEAN_OF_MEANS
    yield from _lost_ties(recording)
    yield from _of_losses(steps)
    if len(recording.islands) > 1:
        words = f"its ranks train in {len(recording.islands)} groups, between which the gradients are never reduced"
        yield "unreduced_gradient", f"{words}. That is right only if the weights are averaged later, as in local SGD"
    left: dict[str, set[str]] = {}  # the files of the optimizers' states
    for step in steps:
        if step.sent and SIGNIFICANT_BITS[step.sent] < SIGNIFICANT_BITS[recording.dtype]:
            yield "gradient_precision", f"its gradients are sent in {step.sent}, and were judged only to that precision"
        taken = [f"{kind}/{name}" for kind in STATE_KINDS for name in step.handed_over]
        if any(step.files(f"before_{key}") != left[key] for key in taken if key in left):
            yield "state_lost", "a new optimizer takes over its weights, without the last one's state"
        left |= {key: step.files(key) for key in step.tensors}
    if carried := dict.fromkeys(name for step in steps for name in step.carried):
        yield "carried_over", f"{some(carried, 2)} begin a step with gradients that an earlier backward has left"
    moved = []
    for step in steps:
        updated = step.changed("old", "param")
        moved += [name for name in updated if name in step.frozen]
    if moved:
        listed = some(dict.fromkeys(moved), 2)  # each once
        yield "carried_over", f"{listed} are frozen, and yet still have gradients and are updated"
    if any(record.get("has_idle_clip") for step in steps for record in step.by_rank):
        yield "clip", "its clip comes before backward or after the update, or is given no weights that have gradients"
    if any(step.has_split_clip for step in steps):
        yield "split_clip", "it clips one optimizer's weights in several calls, each by its own norm and not the whole"
    if names := recording.unsure_shards:
        words = f"{some(names, 2)} start alike on ranks with the same samples, and get different gradients"
        yield "shards", f"{words}. mpar has taken them for shards; if they are copies, they are never reduced"

    held = {name for step in steps for name in step.classes}
    if idle := [name for name in recording.weights if name not in held | last.frozen]:
        yield "no_optimizer", f"{some(idle, 2)} need gradients, and no optimizer was seen to update them"
    if still := _never_moved(recording):
        yield "never_moves", f"no update has moved {some(still, 2)}"
    if huge := [name for name in first.trained if abs(first.wide(f"before/{name}")).max(initial=0) > HUGE]:
        yield "huge_weights", f"{some(huge, 2)} start with values above {HUGE:g}, as memory that was never set has"

    between = [
        name
        for before, step in pairwise(steps)
        for name in before.settings
        if before.files(f"param/{name}") != step.files(f"before/{name}")
    ]
    for names, when in (
        ([name for step in steps for name in step.changed("clipped", "used")], "between the clip and the update"),
        ([name for step in steps for name in step.changed("before", "old")], "between a forward pass and its update"),
        (between, "between an update and the next forward pass"),
    ):
        if names:
            yield "edits", f"its own code changes {some(dict.fromkeys(names), 2)} {when}, and that was not checked"


MEAN_OF_MEANS = (
    "its micro-batches or ranks each take their own mean, over unequal numbers of targets, so some targets count for "
    "more than others. Divide by the step's whole count"
)


def _of_losses(steps: list[RecordedStep]) -> Iterator[tuple[str, str]]:
    """What is given to backward, and what is not."""
    for step in steps:
        record = step.by_rank[-1]
        for words in step.terms.doubts(record["loss_scale"]):
            yield "loss_scale", words
        kept = [each for each in record["passes"] if not each.get("is_cleared")]
        trained = {(each["module"], each["backward"]) for each in kept if each.get("role") == "training"}
        probed = {(each["module"], each["backward"]) for each in kept if each.get("role") == "probe"}
        if dict(probed - trained).keys() & dict(trained).keys() and not record["tape"]["excuse"]:  # as FGSM has
            yield "stray_backward", "a backward in eval mode, or for an input's gradient, adds to those of the training"
    if all(step.by_rank[-1].get("lost_passes") for step in steps):
        yield "no_backward", "in every step, a loss that is made in training mode and with gradients gets no backward"

    # A true constant, such as log(2 pi), comes again in another step.
    if 1 in Counter(number for step in steps for number in step.terms.added).values():
        yield "detach", "a term of its loss is a number with no slope, as from .item() or no_grad; it trains nothing"


def _has_targets_ahead(recording: Recording, shift: int) -> bool:
    with suppress(Unjudged):
        count = 0
        for record in (each for each in recording.steps[1].passes if each["losses"]):
            tokens, given = tokens_of(record, recording.store)
            targets = laid_out(tokens, given, calls_of(record, recording.store)).targets
            if not are_ahead(tokens, targets, shift) or are_ahead(tokens, targets, 1):
                return False
            count += int((targets[:, :-2] != IGNORE).sum())
        return count >= FEWEST_TARGETS
    return False


def _lost_ties(recording: Recording) -> Iterator[tuple[str, str]]:
    """A head that starts as a copy of the embedding, or whose config ties it, and that is a weight of its own."""
    first, weights = recording.steps[1], recording.weights
    tables = [name for name in first.trained if "Embedding" in weights[name]["module"]]
    is_asked = (recording.config or {}).get("tie_word_embeddings")
    for table in tables:
        for name in set(first.trained) - set(tables):
            is_copy = first.files(f"before/{name}") == first.files(f"before/{table}")
            is_head = is_asked and name.endswith("lm_head.weight") and weights[name]["shape"] == weights[table]["shape"]
            if is_head or (is_copy and first.read(f"before/{name}").any()):
                yield "lost_tie", f"{name} looks meant to be tied to {table}, and is trained as a weight of its own"


def _never_moved(recording: Recording) -> list[str]:
    """A small rate, as in a warm-up, may rightly leave some of the weights as they were."""
    steps = recording.steps.values()
    trained = list(dict.fromkeys(name for step in steps for name in step.trained))
    moved = {name for step in steps for name in step.changed("old", "param")}
    if not moved:
        return trained

    def is_stuck(step: RecordedStep, name: str) -> bool:
        is_narrow = step.roundoff(f"param/{name}") > FLOAT32
        return name not in step.trained or is_narrow or not step.read(f"grad/{name}").any()

    return [name for name in trained if name not in moved and all(is_stuck(step, name) for step in steps)]


def conventions(recording: Recording) -> Iterator[str]:
    for step in recording.steps.values():
        if step.is_reduced_late:
            yield "its optimizer averages the gradients over the ranks itself"
        clipped = {name for names in step.clip.groups for name in names}
        if clipped and (spared := [name for name in step.settings if name not in clipped]):
            yield f"its clip leaves out {some(spared, 2)}"
        if len(step.clip.groups) > 1 and not step.has_split_clip:
            yield "it clips each optimizer's weights by their own norm"
    if recording.has_dropped_passes:
        yield "it clears some passes' gradients with no update, and those passes were left out"
    if recording.skipped:
        yield f"the loss scaler skipped {recording.skipped} step(s), which were left out"
