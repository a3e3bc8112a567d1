"""`compare RECORDING`: each step's gradients, clip, update and replicas, until one differs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from mpar.arrays import Array
from mpar.errors import UsageError, some
from mpar.golden import gradient_causes
from mpar.golden.causes import Causes, find_causes, state_causes
from mpar.golden.diagnose import diagnose
from mpar.golden.evidence import Guess
from mpar.golden.keys import kind_of
from mpar.golden.recording import update
from mpar.golden.recording.batches import replicas_of
from mpar.golden.recording.gradients import TOKEN_LOSS, ModelCase, RecordedCase
from mpar.golden.recording.pair import PairCase
from mpar.golden.recording.reader import Recording, Step, Unjudged
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict, ratio
from mpar.nn import Model

COPIES_ROUNDOFFS = 64  # by which copies may differ, where nothing else gives a tolerance
CHEAP = (gradient_causes.gradient_scale, gradient_causes.carried_over, gradient_causes.narrow_sums)
COSTLY = (gradient_causes.tied_gradient, gradient_causes.lost_samples, gradient_causes.balance_loss)


def compare_recording(
    path: str | Path,
    reference: str | Path | None = None,
    *,
    model: Model | None = None,
    dtype: str | None = None,
    before_the_search: Callable[[Verdict], bool] | None = None,
) -> Verdict:
    """The verdict on the first step that fails, or else on the last. `reference` is a recording of one process."""
    judge = Judge(Recording(Path(path)), Recording(Path(reference)) if reference else None, model, dtype)
    for step in judge.recording.steps.values():
        verdict = judge.verdict(step)
        if not verdict.ok:
            break
    if not verdict.tensors:
        raise UsageError(f"nothing in {path} can be judged: {'; and '.join(verdict.unchecked)}")
    if not verdict.ok and (before_the_search is None or before_the_search(verdict)):
        state_causes(verdict, judge.causes(verdict))
        verdict.explanation = verdict.explanation or judge.doubt(verdict)
    return verdict


class Judge:
    def __init__(self, recording: Recording, one: Recording | None, model: Model | None, dtype: str | None) -> None:
        self.recording, self.has_named_model = recording, model is not None
        # Even in float64, most scripts have some float32 in them.
        self.dtype = dtype or recording.dtype.replace("float64", "float32")
        self.unchecked: dict[str, None] = {}
        self.conventions: dict[str, None] = {}
        self.changed: dict[str, dict[str, None]] = defaultdict(dict)  # by when the script's own code changes them
        self.case: RecordedCase | None = None
        first = recording.steps[1]
        split = [name for name in first.settings if _differ(first, f"before/{name}") and _differ(first, f"used/{name}")]
        if split and not any(piece.cuts for piece in first.tensors.pieces[f"before/{split[0]}"]):
            raise UsageError(
                f"the ranks have different values and gradients under the name {split[0]}, from the start. mpar cannot "
                "tell shards that are not DTensors from replicas that were never made alike"
            )
        try:
            if one:
                pair = PairCase(one, recording, self.dtype)
                pair.check_that_they_are_alike()
                self.case = pair
            else:
                self.case = ModelCase(recording, self.dtype, model)
        except Unjudged as reason:
            self.unchecked[f"the gradients were not checked: {reason}"] = None
        updated = {name for step in recording.steps.values() for name in step.settings}
        if idle := [name for name in recording.weights if name not in updated and name not in first.frozen]:
            self.unchecked[f"{some(idle, 2)}, which no optimizer was seen to update"] = None
        if recording.has_dropped_passes:
            self.unchecked["passes whose gradients the script cleared with no update"] = None
        if skipped := recording.skipped:
            self.unchecked[f"{skipped} step(s) that the loss scaler skipped"] = None

    def verdict(self, step: Step) -> Verdict:
        verdict = Verdict(self.dtype, step.number, [], [], steps=list(range(1, step.number + 1)))
        is_reduced_late = self._is_reduced_late(step)
        self._note_conventions(step)
        self._note_changes(step)
        if self.case:
            self.case.is_reduced_late = is_reduced_late
            try:
                self._gradients(self.case, step, verdict)
            except Unjudged as reason:
                self.unchecked[f"the gradients were not checked from step {step.number} on: {reason}"] = None
                self.case = None
        try:
            self._take(verdict, step, update.Clip(step).checks())
        except Unjudged as reason:
            self.unchecked[f"the clip was not checked: {reason}"] = None
        self._cleared(step, verdict)
        self._update(step, verdict)
        self._replicas(step, verdict, ("before", "param") if is_reduced_late else ("before", "grad", "used", "param"))
        verdict.conventions = [*(self.case.conventions if self.case else []), *self.conventions]
        changes = [f"what changes {some(names, 2)} {when}" for when, names in self.changed.items() if names]
        verdict.unchecked = [*self.unchecked, *changes]
        return verdict

    def _is_reduced_late(self, step: Step) -> bool:
        """An optimizer of its own may sum the gradients. Then they differ between the ranks, and the weights do not."""
        names = list(step.settings)
        is_own = not all(map(update.is_pytorchs, step.settings.values()))
        if not is_own or step.clips or not any(_differ(step, f"grad/{n}") for n in names):
            return False
        self.conventions["its optimizer sums the gradients over the ranks itself"] = None
        return not any(_differ(step, f"param/{name}") for name in names)

    def _note_conventions(self, step: Step) -> None:
        is_split = any(piece.cuts for pieces in step.tensors.pieces.values() for piece in pieces)
        if len(replicas_of(step)) < self.recording.ranks and not is_split:
            self.conventions["some ranks have the very same samples, which mpar has counted once"] = None
        clipped = {name for call in step.clips for name in call["names"]}
        if clipped and (spared := [name for name in step.settings if name not in clipped and step.has(f"grad/{name}")]):
            self.conventions[f"its clip leaves out {some(spared, 2)}"] = None

    def _note_changes(self, step: Step) -> None:
        gradients = [f"the gradient of {name}" for name in step.changed("clipped", "used")]
        self.changed["between the clip and the update"] |= dict.fromkeys(gradients)
        self.changed["between a forward pass and its update"] |= dict.fromkeys(step.changed("before", "old"))
        if previous := self.recording.steps.get(step.number - 1):
            for name in previous.settings:
                if not np.array_equal(previous.read(f"param/{name}"), step.read(f"before/{name}")):
                    self.changed["between an update and the next forward pass"][name] = None

    def _cleared(self, step: Step, verdict: Verdict) -> None:
        """The clip has seen gradients, and the optimizer none."""
        names = [name for name in step.changed("clipped", "used") if step.read(f"clipped/{name}").any()]
        if names and not verdict.first_difference and not any(step.read(f"used/{n}").any() for n in step.settings):
            self._take(verdict, step, [update.Check(f"used/{names[0]}", step.read(f"clipped/{names[0]}"), 0.0)])
            verdict.cause, verdict.explanation = "not_updated", "its gradients are cleared before the optimizer's step"

    def _take(self, verdict: Verdict, step: Step, checks: Iterable[update.Check]) -> None:
        for key, expected, tolerance in checks:
            self._measure(verdict, key, expected, step.read(key), tolerance)

    def _measure(self, verdict: Verdict, key: str, expected: Array, found: Array, tolerance: float) -> None:
        if (
            not verdict.measure(key, distance(found, expected), distance(expected), tolerance)
            and not verdict.first_difference
        ):
            counts = {"the number of ranks": self.recording.ranks}
            counts["the number of micro-batches"] = len(self.recording.steps[verdict.step].by_rank[0]["passes"])
            verdict.first_difference = key
            verdict.looks_like = diagnose(expected, found, tolerance, counts, samples=1)

    def _gradients(self, case: RecordedCase, step: Step, verdict: Verdict) -> None:
        found = case.open(step.number)
        if any(case.unexplained(case.own, step.number, list(found.sizes))):
            case.adopt_conventions(step.number)
        replayed = case.replay(case.own, step.number)
        for key in found.sizes:
            expected, figures = next(replayed.alternatives(key)), found.figures[key]
            growth = ratio(distance(expected), figures["norm"]) if figures["norm"] else 1.0  # under another convention
            self._measure(verdict, key, expected, found.read(key), figures["tolerance"] * max(growth, 1.0))

    def _update(self, step: Step, verdict: Verdict) -> None:
        previous = self.recording.steps.get(step.number - 1)
        unknown: dict[str, list[str]] = {}  # by the reason
        for name, setting in step.settings.items():
            try:
                if not update.has_formula(setting):
                    raise Unjudged(f"mpar has no formula for {setting.classes[0]}")
                checks = list(update.update_checks(step, name, previous))
                if not update.is_pytorchs(setting) and any(distance(step.read(k), e) > t for k, e, t in checks):
                    raise Unjudged(
                        f"{setting.classes[0]} is the script's own, and does not do just what its base class does"
                    )
                self._take(verdict, step, checks)
            except Unjudged as reason:
                unknown.setdefault(str(reason), []).append(name)

        pair = self.case if isinstance(self.case, PairCase) else None
        if pair:
            self._same_settings(pair, step, verdict)
        for why, names in unknown.items():
            try:
                if not pair:
                    raise Unjudged(why)
                self._take(verdict, step, pair.weight_checks(step.number, names))
            except Unjudged as reason:
                self.unchecked[f"the update of {some(names, 1)} was not checked: {reason}"] = None

    def _same_settings(self, pair: PairCase, step: Step, verdict: Verdict) -> None:
        others = {f"param/{name}": pair.other_setting(step.number, name) for name in self.recording.shapes}
        limits = [{call["limit"] for call in each.by_rank[0]["clips"]} for each in (step, pair.one.steps[step.number])]
        if limits[0] != limits[1] and step.settings:
            own, ones = (some(each) or "none" for each in limits)
            words = f"its clip's limit is {own}, where the one process's is {ones}"
            others = {"clip": words} | others
        for key, other in others.items():
            if other and not verdict.first_difference:
                verdict.measure(key, np.inf, 1.0, 1.0)
                verdict.first_difference, verdict.looks_like = key, other
                verdict.cause, verdict.explanation = "settings", other

    def _replicas(self, step: Step, verdict: Verdict, kinds: tuple[str, ...]) -> None:
        for key in step.tensors.tensors:
            if kind_of(key) not in kinds or not _differ(step, key):
                continue
            gap, *ranks = step.tensors.gaps[key]
            tolerance = COPIES_ROUNDOFFS * max(step.roundoff(key), update.FLOAT32) * distance(step.read(key))
            verdict.replicas[key] = {"ranks": ranks, "share": min(ratio(gap, tolerance), 1e300)}
        if any(len(pieces) > 1 and not pieces[0].cuts for pieces in step.tensors.pieces.values()):
            verdict.measure("replicas", 0.0, 1.0, COPIES_ROUNDOFFS * update.FLOAT32)

    # Why it differs.

    def causes(self, verdict: Verdict) -> Causes:
        step, first = self.recording.steps[verdict.step], kind_of(verdict.first_difference or "grad")
        if verdict.cause:
            seen = {verdict.cause: str(verdict.explanation)}
        elif first == "clipped":
            seen = _unreduced(step, verdict) or update.Clip(step).cause(self.case.tied if self.case else None)
        elif first not in ("grad", TOKEN_LOSS):
            seen = _unreduced(step, verdict) or update.cause_in_update(step, verdict.differing)
        else:
            seen = _unreduced(step, verdict) or _clipped_early(step) or self._own_shards(step, verdict)
        if seen or not self.case or not verdict.first_difference or first not in ("grad", TOKEN_LOSS):
            return Causes([[Guess(cause, words, {})] for cause, words in seen.items()])
        try:
            for number in self.recording.steps:
                self.case.open(number)
        except Unjudged:
            pass  # the steps up to there must do
        return find_causes(self.case, (CHEAP, COSTLY, (gradient_causes.other_config,)))

    def _own_shards(self, step: Step, verdict: Verdict) -> dict[str, str]:
        """Is each rank's shard of a wrong gradient made from that rank's own samples alone?"""
        case, keys = self.case, [key for key in verdict.differing if kind_of(key) == "grad"]
        if not isinstance(case, ModelCase) or not keys or not all(step.has(key) for key in keys):
            return {}
        key, ranks = min(keys, key=case.found[step.number].sizes.__getitem__), self.recording.ranks
        cuts = step.tensors.pieces[key][0].cuts
        if len(replicas_of(step)) != ranks or [cut[2] for cut in cuts] != [ranks] or ranks == 1:
            return {}
        batch, shape = case.batch(case.own, step.number), step.shapes[key.removeprefix("grad/")]
        terms = case.gradients_of(case.own, step.number, batch, [key]).reshape(len(batch), *shape)
        replicas, shards, start = np.array([each.replica for each in case.passes[step.number]]), [], 0
        for piece in sorted(step.tensors.pieces[key], key=lambda piece: piece.cuts[0][1]):
            rows = range(start, start := start + piece.info.shape[cuts[0][0]])
            shards.append(terms[replicas == piece.rank].sum(axis=0).take(rows, cuts[0][0]))
        own, tolerance = np.concatenate(shards, cuts[0][0]), case.found[step.number].figures[key]["tolerance"]
        if any(distance(step.read(key), factor * own) <= factor * tolerance for factor in (1, ranks)):
            words = f"each rank's shard of {key} comes from that rank's own samples alone: it is never reduced"
            return {"unreduced_gradient": words}
        return {}

    def doubt(self, verdict: Verdict) -> str | None:
        """What the search for a cause could not rule out."""
        first = kind_of(verdict.first_difference or "")
        if self.has_named_model and first == TOKEN_LOSS:
            return "a model that is not quite the one that --model names, as its forward pass already differs"
        if isinstance(self.case, PairCase) and first == "grad" and self.case.has_uneven_targets(verdict.step):
            return "a mean of means, which is a convention: its micro-batches have unequal numbers of targets"
        return None


def _differ(step: Step, key: str) -> bool:
    """Do the ranks' copies of a tensor, or of a shard of it?"""
    pieces = step.tensors.pieces.get(key, ())
    if len({(str(piece.cuts), id(piece.read)) for piece in pieces}) > len({str(piece.cuts) for piece in pieces}):
        step.tensors.read(key)
    return key in step.tensors.gaps


def _unreduced(step: Step, verdict: Verdict) -> dict[str, str]:
    """Replicas that start alike have different gradients."""
    drifted = {
        kind: [key.partition("/")[2] for key in verdict.drifted if kind_of(key) == kind]
        for kind in ("before", "grad", "used")
    }
    if drifted["before"]:
        return {"replicas": f"the ranks start the step with different copies of {some(drifted['before'], 2)}"}
    if drifted["grad"]:
        when = "at the update" if drifted["used"] else "at the clip, which comes before the reduction"
        return {"unreduced_gradient": f"each rank still has its own gradient of {some(drifted['grad'], 2)} {when}"}
    return {}


def _clipped_early(step: Step) -> dict[str, str]:
    for record in step.by_rank:
        for call in record["clips"]:
            if call["passes"] < len(record["passes"]) and (call["norm"] or 0) > call["limit"]:
                words = (
                    f"it clips after micro-batch {call['passes']} of {len(record['passes'])}, and not once for the step"
                )
                return {"clip_each_micro_batch": words}
    return {}
