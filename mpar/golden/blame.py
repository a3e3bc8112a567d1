"""After a step has failed: is the candidate to blame, and for what? This takes replays, which a pass never needs."""

import math
from collections.abc import Mapping

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array
from mpar.files.text import read_json
from mpar.golden.causes import explanations
from mpar.golden.comparison import Comparison
from mpar.golden.evidence import Evidence
from mpar.golden.keys import kind_of
from mpar.golden.replay import Replayer
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict
from mpar.nn import Model
from mpar.sources.models import find_model
from mpar.sources.user_model import is_users

MOST_TO_RERUN = 2**23  # parameters, for a fault that has to be replayed over several steps


def _rerunnable_model(comparison: Comparison) -> Model | None:
    init = comparison.pack.folder / "init"
    if comparison.model or is_users(read_json(init / "config.json")):
        return comparison.model
    return find_model(str(init)).model


def restart(comparison: Comparison, previous: Comparison) -> bool:
    """Take this step again from the candidate's own last state, if it gave one.

    That state passed. But Adam can turn a tiny gradient's rounding into a weight's error that later steps feel.
    """
    pack, step = comparison.pack, comparison.step
    state = [key for key in previous.candidate.keys if kind_of(key) in ("param", "exp_avg", "exp_avg_sq")]
    weights = {key for key in pack.keys if kind_of(key) == "param"}
    if previous.step != step - 1 or not weights <= set(state) or not (pack.folder / "init").is_dir():
        return False
    model = _rerunnable_model(comparison)
    if not model or model.size > MOST_TO_RERUN:
        return False
    replayer = Replayer(pack, model)
    own = {key: array.astype(np.float64) for key, array in previous.all_found(state).items()}
    comparison.restarted = replayer.replay(replayer.own, range(step, step + 1), own)
    return True


def name_the_cause(comparison: Comparison, verdict: Verdict, after: int) -> None:
    """Step `after` is the last that is known to agree, or 0."""
    if not all(math.isfinite(verdict.tensors[key]["share"]) for key in verdict.differing):
        return  # other tokens, a transpose or a NaN, which the pattern has named
    if not (comparison.pack.folder / "init").is_dir():
        return
    found = comparison.all_found(comparison.candidate.keys)
    causes = _another_step(comparison, found) or _replayed(comparison, found, verdict.differing, after)
    if not causes and not after:  # a lower precision would have shown in the earlier step too
        causes = _precision(comparison, found)
    if len(causes) == 1:
        ((verdict.cause, verdict.explanation),) = causes.items()
    elif causes:
        verdict.explanation = f"these tensors cannot tell which: {'; or '.join(causes.values())}"


def _replayed(comparison: Comparison, found: Mapping[str, Array], differing: list[str], after: int) -> dict[str, str]:
    step = comparison.step
    model = _rerunnable_model(comparison)
    replayer = Replayer(comparison.pack, model)
    tolerances = {key: figure["tolerance"] for key, figure in comparison.figures(comparison.dtype, step).items()}
    # The fault may have begun with this step, or after the last one compared, or unseen with the first.
    firsts = (step, after + 1, 1) if model and model.size <= MOST_TO_RERUN else (step,)
    for first in dict.fromkeys(firsts):
        if guesses := explanations(Evidence(replayer, range(first, step + 1), found, tolerances, differing)):
            return {guess.cause: guess.words for guess in guesses}
    return {}


def _another_step(comparison: Comparison, found: Mapping[str, Array]) -> dict[str, str]:
    pack = comparison.pack
    for step in map(int, pack.manifest["steps"]):
        figures = comparison.figures(comparison.dtype, step)
        if all(distance(array, pack.read(step, key)) <= figures[key]["tolerance"] for key, array in found.items()):
            return {"wrong_step": f"these are the tensors of step {step}; give --step {step}"}
    return {}


def _precision(comparison: Comparison, found: Mapping[str, Array]) -> dict[str, str]:
    """A small fault passes in a lower precision too. So the errors must be of that rounding's size everywhere."""
    pack, step = comparison.pack, comparison.step
    errors = {key: distance(array, pack.read(step, key)) for key, array in found.items()}
    for dtype in ("float32", "float16", "bfloat16"):
        if SIGNIFICANT_BITS[dtype] >= SIGNIFICANT_BITS[comparison.dtype] or dtype not in pack.manifest["tolerances"]:
            continue
        figures = comparison.figures(dtype, step)
        sizable = [key for key, array in found.items() if array.size > 16 and figures[key]["error"]]
        if len(sizable) < 4 or any(errors[key] > figures[key]["tolerance"] for key in found):
            continue
        if np.quantile([errors[key] / figures[key]["error"] for key in sizable], 0.25) > 0.25:
            return {"precision": f"it is what {dtype} rounding gives; if that is meant, add --dtype {dtype}"}
    return {}
