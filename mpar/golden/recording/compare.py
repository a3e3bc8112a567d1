"""`compare RECORDING`: choose a reference that reproduces the script, judge by it, and say what is in doubt."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mpar.errors import UsageError, nearest, some
from mpar.golden import muon
from mpar.golden.causes import table
from mpar.golden.causes.search import Causes, find_causes
from mpar.golden.form import LINKS, OF_PASSES, link_of
from mpar.golden.judge import judge
from mpar.golden.keys import kind_of
from mpar.golden.recording import habits, pair
from mpar.golden.recording.case import RecordedCase
from mpar.golden.recording.own_forward import OwnForward
from mpar.golden.recording.own_model import OwnModel
from mpar.golden.recording.reader import Recording
from mpar.golden.recording.slopes import TOKEN_LOSS, Slopes
from mpar.golden.replay import Replay
from mpar.golden.rules import Unjudged
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict
from mpar.nn import Model

NO_ARCHITECTURE = "the architecture: the gradients are those of the forward pass that ran, whether or not it was meant"


def compare_recording(
    path: str | Path,
    reference: str | Path | None = None,
    *,
    model: Model | None = None,
    dtype: str | None = None,
    allow: Sequence[str] = (),
    before_the_search: Callable[[Verdict], bool] | None = None,
) -> Verdict:
    """The verdict on the first step that fails, or else on the last.

    `reference` is a recording of one process. `allow` has the names of the doubts that are waived.
    """
    for name in allow:
        if name not in habits.DOUBTS:
            hint = nearest(name, habits.DOUBTS) or f"; they are {', '.join(habits.DOUBTS)}"
            raise UsageError(f"--allow {name}: there is no such doubt{hint}")
    recording, one = (
        Recording(Path(path), allow, must_agree=bool(reference)),
        Recording(Path(reference)) if reference else None,
    )
    if one:
        pair.check_that_they_are_alike(one, recording)
    notes: list[str] = []
    references = _references(recording, one, model, dtype or recording.dtype, notes)
    case, verdict = _by_the_first_that_serves(recording, one, references, notes)
    verdict.allowed = allow
    _add_the_account(case, verdict, notes)
    if verdict.verdict == "fail" and not verdict.cause and (before_the_search is None or before_the_search(verdict)):
        _explain(case, verdict, has_named_model=model is not None)
    return verdict


def _references(
    recording: Recording, one: Recording | None, model: Model | None, dtype: str, notes: list[str]
) -> Iterator[Slopes]:
    """The one that knows most comes first. `notes` is told why any is left out."""
    try:
        if not one:
            yield (own := OwnModel(recording, dtype, model))
            if not own.weighings[1].is_measured and any(len(set(own.counts(step))) > 1 for step in recording.steps):
                yield OwnModel(recording, dtype, model, by_pass=True)
        elif any(each["is_random"] for run in (one, recording) for each in run.steps[1].passes):
            raise Unjudged("its forward pass draws random numbers, as dropout does, and the two runs draw other ones")
        elif one.first["format_version"] == 1:
            yield pair.StoredProcess(one, dtype, recording)
        else:
            yield from (pair.OneProcess(one, dtype, has_stops, weights=recording) for has_stops in (False, True))
    except Unjudged as reason:
        notes.append(f"what {'the one process' if one else 'a model of its own'} would show mpar, as {reason}")
    yield from (OwnForward(recording, dtype, has_stops) for has_stops in (False, True))


def _by_the_first_that_serves(
    recording: Recording, one: Recording | None, references: Iterator[Slopes], notes: list[str]
) -> tuple[RecordedCase, Verdict]:
    """A reference serves if the gradients agree with it, or differ in a way that no other could excuse."""
    lent = pair.lend_its_updates(one, recording) if one else ()
    forward, accusing, stopped = None, None, list[str]()
    for reference in references:
        is_model = isinstance(reference, OwnModel)
        case = RecordedCase(recording, reference, reference if is_model else forward, one, lent)  # type: ignore[arg-type]
        verdict = judge(case, recording.steps)
        differs = kind_of(verdict.first_difference or "") == "grad" and not verdict.cause
        has_stops = getattr(reference, "has_stops", False)
        if has_stops and stopped and not differs and "gradients" not in verdict.reasons:
            verdict.doubt("detach", f"a detach or no_grad keeps part of the slope from {some(stopped, 2)}")
        if not differs and "gradients" not in verdict.reasons:
            return case, verdict
        if isinstance(reference, OwnModel):
            forward = reference if TOKEN_LOSS in verdict.tensors and "forward" not in verdict.reasons else None
            notes += [f"its forward pass was {words}" for words in verdict.reasons.get("forward", ())]
            if differs and _is_a_known_fault(case, reference):
                return case, verdict
            # Its difference counts only if the loss is known to be just what mpar's model has.
            weighing = reference.weighings[verdict.step]
            differs &= weighing.is_plain and bool(weighing.total or len(set(reference.counts(verdict.step))) == 1)
        elif differs and (has_stops or isinstance(reference, pair.StoredProcess)):
            return case, verdict
        stopped = [key.removeprefix("grad/") for key in verdict.differing if kind_of(key) == "grad" and not is_model]
        accusing = (case, verdict) if differs else accusing
    return accusing or (case, verdict)


def _is_a_known_fault(case: RecordedCase, model: OwnModel) -> bool:
    """One of the loss that the script has written, to which its own forward pass would be blind."""
    causes = find_causes(case, [[table.SCALE], [table.TIED, *[table.BALANCE] * model.has_models_loss]], OF_PASSES)
    is_exact = all(not guesses[0].is_fitted for guesses in causes.found) or model.weighings[1].is_plain
    return bool(causes.found) and not causes.remaining and is_exact


def _add_the_account(case: RecordedCase, verdict: Verdict, notes: list[str]) -> None:
    """What was checked, by what, and what is in doubt."""
    recording, reference = case.recording, case.reference
    factors = [reference.factors[step] for step in verdict.steps if step in reference.factors]
    for name, words in habits.doubts(recording):
        verdict.doubt(name, words)
    for words in [factor.doubt for factor in factors if factor.doubt and not verdict.differing][:1]:
        verdict.doubt("loss_scale", words)
    if twins := [key.removeprefix("grad/") for key in getattr(reference, "twins", {}).get(verdict.step, ())]:
        words = (
            "have the gradients of shards, and yet the same values on each rank, as from one seed. They will stay so"
        )
        verdict.doubt("shards", f"{some(twins, 2)} {words}")
    if getattr(reference, "by_pass", False):
        verdict.doubt("mean_of_means", habits.MEAN_OF_MEANS)
    conventions = [*(case.forward or reference).conventions, *(factor.convention for factor in factors)]
    verdict.conventions = list(filter(None, dict.fromkeys([*conventions, *habits.conventions(recording)])))

    links = set(map(link_of, verdict.tensors)) | ({"forward"} if case.forward else set())
    if any(len(pieces) > 1 and not pieces[0].cuts for pieces in recording.steps[1].pieces.pieces.values()):
        links.add("replicas")
    verdict.checked = [link for link in LINKS if link in links and link not in verdict.reasons]
    if "grad" not in verdict.coverage:
        verdict.blind_spots += notes
        return
    verdict.reference = reference.words
    if case.forward and case.forward is not reference:
        verdict.reference += "; and mpar's own model, for each token's loss"
    if not case.forward:
        verdict.blind_spots += [NO_ARCHITECTURE, *notes]
    if not reference.weighings[1].total and not isinstance(reference, OwnModel):
        verdict.blind_spots.append("the loss's scale, as it is not a plain mean of a cross-entropy")
    if "update" in verdict.reasons and verdict.verdict != "fail":  # perhaps a script's own Adam is not quite Adam
        causes = find_causes(case, [table.OF_THE_UPDATE], ("exp_avg", "exp_avg_sq", "param"))
        for guesses in causes.found if not causes.remaining else ():
            verdict.doubt("update", "; or ".join(guess.words for guess in guesses))


def _explain(case: RecordedCase, verdict: Verdict, has_named_model: bool) -> None:
    step, link = case.recording.steps[verdict.step], link_of(verdict.first_difference or "param")
    replay = Replay(case, case.reference.own, verdict.step)
    causes = Causes.of(_own_shards(case, verdict) or muon.other_matrices(replay, verdict.differing))
    if not causes.found and verdict.first_difference:
        # Each link has its own inputs in a recording, so the one that differs first is all that needs explaining.
        links = ("forward", "gradients") if link in case.reference.links else (link,)
        scope = {kind_of(key) for key in step.keys if link_of(key) in links}
        causes = find_causes(case, table.table(bool(case.reference.model), is_pack=False), scope)
    if not causes.found and link == "gradients" and case.forward and case.forward is not case.reference:
        by_model = RecordedCase(case.recording, case.forward, case.forward, case.one, case.lent)
        causes = find_causes(by_model, [table.OF_THE_LOSS], ["grad"])
    whole = math.sqrt(sum(step.squares.values()))
    norms = sorted({call["norm"] for record in step.by_rank for call in record["clips"] if call["norm"]})
    if not causes.found and link == "clip" and norms and not any(math.isclose(n, whole, rel_tol=0.02) for n in norms):
        seen = some((f"{norm:.3g}" for norm in norms), 4)
        causes = Causes.of({"clip_norm": f"its clip went by a norm of {seen}; the whole gradient's is {whole:.3g}"})
    causes.state(verdict)
    if not causes.found and link == "forward" and has_named_model:
        verdict.explanation = (
            "a model that is not quite the one that --model names, as its forward pass already differs"
        )
    elif not causes.found and link == "gradients" and "mean_of_means" in verdict.reasons and case.one:
        verdict.explanation = "its mean of means, which weighs the targets otherwise than the one process does"
    elif not causes.found and link == "gradients" and isinstance(case.reference, OwnForward):
        verdict.explanation = "a custom backward, a hook or a collective that does not give its forward's slope"


def _own_shards(case: RecordedCase, verdict: Verdict) -> dict[str, str]:
    """Is each rank's shard of a wrong gradient made from that rank's own samples alone?"""
    step, ranks = case.recording.steps[verdict.step], case.recording.ranks
    keys = [key for key in verdict.differing if kind_of(key) == "grad" and key in step.pieces.pieces]
    if not keys or ranks == 1 or len(step.replicas) != ranks or case.one:
        return {}
    key = min(keys, key=step.size)
    pieces, start = sorted(step.pieces.pieces[key], key=lambda piece: piece.cuts), 0
    if [cut[2] for cut in pieces[0].cuts] != [ranks]:
        return {}
    for piece in pieces:
        axis, own = piece.cuts[0][0], case.reference.own.changed(only_rank=piece.rank)
        rows = range(start, start := start + piece.info.shape[axis])
        values, tolerance = Replay(case, own, verdict.step).expected(key)
        if not any(
            distance(piece.read(), factor * values.take(rows, axis)) <= factor * tolerance for factor in (1, ranks)
        ):
            return {}
    words = f"each rank's shard of {key} comes from that rank's own samples alone: it is never reduced"
    return {"unreduced_gradient": words}
