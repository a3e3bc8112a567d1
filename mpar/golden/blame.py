"""After a step has failed against a pack: what did the candidate do instead?"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS
from mpar.errors import some
from mpar.golden import gradient_causes, muon, update_causes
from mpar.golden.candidates import Pieces
from mpar.golden.causes import Causes, find_causes, state_causes
from mpar.golden.comparison import Comparison
from mpar.golden.evidence import Guess
from mpar.golden.keys import kind_of
from mpar.golden.replay import PackCase
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict

CHEAP = (
    update_causes.not_updated,
    update_causes.learning_rate,
    update_causes.weight_decay,
    update_causes.clip_before_unscale,
    update_causes.clip_norm,
    update_causes.adam,
    update_causes.lost_state,
    update_causes.narrow_state,
    update_causes.recorded_after_the_clip,
    gradient_causes.gradient_scale,
    gradient_causes.carried_over,
    gradient_causes.narrow_sums,
)
# These run forward and backward again for each guess.
COSTLY = (
    gradient_causes.tied_gradient,
    gradient_causes.mean_of_means,
    gradient_causes.lost_samples,
    gradient_causes.balance_loss,
    gradient_causes.loss_terms,
    update_causes.rounded_weights,
)
COSTLIEST = (gradient_causes.other_config, update_causes.clip_for_each_micro_batch)


def name_the_causes(comparisons: Mapping[int, Comparison], verdict: Verdict) -> None:
    """`comparisons` has every step of the candidate's, and the `verdict` is on the first that has failed."""
    failed = comparisons[verdict.step]
    if not all(math.isfinite(verdict.tensors[key]["share"]) for key in verdict.differing):
        return  # other tokens, a transpose or a NaN, which the pattern has named
    if not failed.pack.init.is_dir():
        return
    case = PackCase(failed.pack, failed.rerunnable_model(), {step: c.as_found() for step, c in comparisons.items()})
    later_steps = [step for step in case.found if step > verdict.step]
    beyond_reach = next((step for step in later_steps if not case.can_replay_after_a_difference(step)), math.inf)
    case.found = {step: found for step, found in case.found.items() if step < beyond_reach}

    causes = _one(_another_step(failed) or _unreduced(failed, verdict))
    if not causes.found and not case.lacking:
        causes = _one(muon.other_matrices(case.replay(case.own, verdict.step), verdict.differing))
        causes = causes if causes.found else find_causes(case, (CHEAP, COSTLY, COSTLIEST))
    if not causes.found and verdict.step == min(comparisons):  # a lower precision would have shown sooner too
        causes = _one(_precision(failed, [comparisons[step] for step in case.found]))
    state_causes(verdict, causes)
    if not causes.found:
        verdict.explanation = _doubt(case, verdict)


def _one(cause: Mapping[str, str]) -> Causes:
    return Causes([[Guess(name, words, {})] for name, words in cause.items()])


def _doubt(case: PackCase, verdict: Verdict) -> str | None:
    """What the search for a cause could not rule out."""
    if case.lacking and kind_of(str(verdict.first_difference)) == "param":
        return f"rounding that the rule has enlarged; add {' and '.join(case.lacking)} for the update to be made again"
    if case.lack_of_memory:
        return f"a cause that only forward and backward would show; to run them needs {case.lack_of_memory}"
    if verdict.step > 1 and not any(case.has_all("param", step) for step in (verdict.step - 1, verdict.step)):
        return f"rounding that an earlier update has enlarged; give step {verdict.step - 1}'s weights to rule that out"
    return None


def _another_step(comparison: Comparison) -> dict[str, str]:
    pack, found = comparison.pack, comparison.as_found()
    keys = sorted(found.sizes, key=found.sizes.__getitem__)
    for step in map(int, pack.manifest["steps"]):
        figures = comparison.figures(comparison.dtype, step)
        if all(distance(found.read(key), pack.read(step, key)) <= figures[key]["tolerance"] for key in keys):
            return {"wrong_step": f"these are the tensors of step {step}; give --step {step}"}
    return {}


def _unreduced(comparison: Comparison, verdict: Verdict) -> dict[str, str]:
    """The ranks' copies of each wrong gradient are terms of the right one, which nothing has added up."""
    file, pack, step = comparison.file, comparison.pack, comparison.step
    wrong = [key for key in verdict.differing if kind_of(key) == "grad"]
    if not isinstance(file, Pieces) or verdict.first_difference not in wrong or not set(wrong) <= set(verdict.drifted):
        return {}
    for word, is_mean in (("sum", False), ("mean", True)):
        reduced = Comparison(pack, file.reduced(is_mean), step, comparison.dtype, comparison.model).as_found()
        if all(distance(reduced.read(k), pack.read(step, k)) <= reduced.figures[k]["tolerance"] for k in wrong):
            names = some([key.removeprefix("grad/") for key in wrong], 2)
            return {"unreduced_gradient": f"each rank keeps its own gradient of {names}; their {word} is the pack's"}
    return {}


def _precision(comparison: Comparison, every_step: Sequence[Comparison]) -> dict[str, str]:
    """A small fault passes in a lower precision too. So the errors must be of that rounding's size everywhere."""
    pack, step, found = comparison.pack, comparison.step, comparison.as_found()
    if not {"act", "loss"} & set(map(kind_of, found.sizes)):
        return {}  # without the forward pass, gradients that are only summed in 16 bits look the same
    errors = {key: distance(found.read(key), pack.read(step, key)) for key in found.sizes}
    for dtype in ("float32", "float16", "bfloat16"):
        if SIGNIFICANT_BITS[dtype] >= SIGNIFICANT_BITS[comparison.dtype] or dtype not in pack.manifest["tolerances"]:
            continue
        figures = comparison.figures(dtype, step)
        sizable = [key for key, size in found.sizes.items() if size > 16 and figures[key]["error"]]
        if len(sizable) < 4 or np.quantile([errors[key] / figures[key]["error"] for key in sizable], 0.25) <= 0.25:
            continue
        looser = [Comparison(pack, each.file, each.step, dtype, each.model) for each in every_step]
        case = PackCase(pack, comparison.rerunnable_model(), {each.step: each.as_found() for each in looser})
        if not case.first_unexplained(case.own):
            return {"precision": f"it is what {dtype} rounding gives; if that is meant, add --dtype {dtype}"}
    return {}
