"""After a step has failed against a pack: what did the candidate do instead?"""

import math
from contextlib import suppress

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS
from mpar.errors import UsageError, some
from mpar.golden import muon
from mpar.golden.causes.search import Causes, Evidence, find_causes
from mpar.golden.causes.table import table
from mpar.golden.form import Step
from mpar.golden.keys import kind_of
from mpar.golden.packs.case import PackCase
from mpar.golden.pieces import Pieces
from mpar.golden.replay import Replay
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict


def explain(case: PackCase, verdict: Verdict) -> None:
    if not all(math.isfinite(verdict.tensors[key]["share"]) for key in verdict.differing):
        return  # other tokens, a transpose or a NaN, which the pattern has named
    if not case.pack.init.is_dir():
        return
    step, case.may_chain = case.steps[verdict.step], True
    _open_later_steps(case, step.number)
    causes = Causes.of(_another_step(case, step) or _unreduced(case, verdict))
    if not causes.found and not case.lacking:
        causes = Causes.of(muon.other_matrices(Replay(case, case.reference.own, step.number), verdict.differing))
        causes = causes if causes.found else find_causes(case, table(bool(case.reference.model), is_pack=True))
    if not causes.found and step.number == min(case.candidates):  # a lower precision would have shown sooner too
        causes = Causes.of(_precision(case, step))
    causes.state(verdict)
    if not causes.found:
        verdict.explanation = _not_ruled_out(case, verdict)


def _open_later_steps(case: PackCase, failed: int) -> None:
    """As far as they can be replayed. After a difference, the pack's own weights and gradients are no guide."""
    with suppress(UsageError):  # a later step's files may be incomplete, since no verdict needed them
        for number in sorted(number for number in case.files if number > failed):
            step = case.open(number, case.files[number]())
            has_state = all(map(step.has, case.groups.state_keys(case.names)))
            if not (case.is_small or (case.reference.model and has_state and case.steps[number - 1].has_all("param"))):
                return
            case.steps[number] = step


def _not_ruled_out(case: PackCase, verdict: Verdict) -> str | None:
    number = verdict.step
    if case.lacking and kind_of(str(verdict.first_difference)) == "param":
        return f"rounding that the rule has enlarged; add {' and '.join(case.lacking)} for the update to be made again"
    if lack := case.reference.lack_of_memory:
        return f"a cause that only forward and backward would show; to run them needs {lack}"
    if number > 1 and not any(case.steps[each].has_all("param") for each in (number - 1, number)):
        return f"rounding that an earlier update has enlarged; give step {number - 1}'s weights to rule that out"
    return None


def twin(case: PackCase, number: int, key: str) -> str | None:
    """Another tensor of the pack that the candidate has put under this key."""
    found, infos = case.steps[number].read(key), case.pack.step(number).tensors
    norm = distance(found)
    for other, figure in case.reference.figures(number).items():
        alike = other != key and other.startswith(f"{kind_of(key)}/") and infos[other].shape == found.shape
        near = norm and abs(figure["norm"] - norm) <= figure["tolerance"] + norm * 1e-3
        if alike and near and case.stored(number, other).fits(found):
            return f"the pack's {other}"
    return None


def _another_step(case: PackCase, step: Step) -> dict[str, str]:
    for number in case.steps:
        if all(case.stored(number, key).fits(step.read(key)) for key in sorted(step.keys, key=step.size)):
            return {"wrong_step": f"these are the tensors of step {number}; give --step {number}"}
    return {}


def _unreduced(case: PackCase, verdict: Verdict) -> dict[str, str]:
    """The ranks' copies of each wrong gradient are terms of the right one, which nothing has added up."""
    number, file = verdict.step, case.candidates[verdict.step].file
    wrong = [key for key in verdict.differing if kind_of(key) == "grad"]
    if not isinstance(file, Pieces) or verdict.first_difference not in wrong or not set(wrong) <= set(verdict.drifted):
        return {}
    for word in ("sum", "mean"):
        reduced = case.open(number, file.reduced(is_mean=word == "mean"))
        if all(case.stored(number, key).fits(reduced.read(key)) for key in wrong):
            names = some([key.removeprefix("grad/") for key in wrong], 2)
            return {"unreduced_gradient": f"each rank keeps its own gradient of {names}; their {word} is the pack's"}
    return {}


def _precision(case: PackCase, step: Step) -> dict[str, str]:
    """A small fault passes in a lower precision too. So the errors must be of that rounding's size everywhere."""
    reference, kinds = case.reference, set(map(kind_of, step.keys))
    if not {"act", "loss"} & kinds:
        return {}  # without the forward pass, gradients that are only summed in 16 bits look the same
    errors = {key: distance(step.read(key), reference.stored(step.number, key)) for key in step.keys}
    bits = SIGNIFICANT_BITS[reference.dtype]
    for dtype in ("float32", "float16", "bfloat16"):
        if SIGNIFICANT_BITS[dtype] >= bits or dtype not in case.pack.manifest["tolerances"]:
            continue
        reference.dtype = dtype  # for good, as this is the last thing that is tried
        figures = reference.figures(step.number)
        sizable = [key for key in step.keys if step.size(key) > 16 and figures[key]["error"]]
        if len(sizable) < 4 or np.quantile([errors[key] / figures[key]["error"] for key in sizable], 0.25) <= 0.25:
            continue
        if not Evidence.against(case, reference.own, kinds):
            return {"precision": f"it is what {dtype} rounding gives; if that is meant, add --dtype {dtype}"}
    return {}
