"""After a step has failed: what did the candidate do instead? golden/causes.py has the faults that are replayed."""

import math
from collections.abc import Mapping

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array
from mpar.errors import some
from mpar.golden import muon
from mpar.golden.candidates import RankFiles
from mpar.golden.causes import explanations
from mpar.golden.comparison import Comparison
from mpar.golden.evidence import Evidence
from mpar.golden.keys import kind_of
from mpar.golden.replay import Replayer
from mpar.golden.tolerance import distance
from mpar.golden.verdict import Verdict


def name_the_cause(comparison: Comparison, verdict: Verdict, after: int) -> None:
    """Step `after` is the last that is known to agree, or 0."""
    if not all(math.isfinite(verdict.tensors[key]["share"]) for key in verdict.differing):
        return  # other tokens, a transpose or a NaN, which the pattern has named
    if not comparison.pack.init.is_dir():
        return
    replayer = Replayer(comparison.pack, comparison.rerunnable_model())
    found = comparison.all_found(comparison.candidate.keys)
    causes = _another_step(comparison, found)
    if not replayer.lacking:
        causes = causes or muon.other_matrices(comparison, replayer, verdict.differing)
        causes = causes or _replayed(comparison, replayer, found, verdict.differing, after)
    causes = causes or _unreduced(comparison, verdict)
    if not causes and not after:  # a lower precision would have shown in the earlier step too
        causes = _precision(comparison, found)
    if len(causes) == 1:
        ((verdict.cause, verdict.explanation),) = causes.items()
    elif causes:
        verdict.explanation = f"these tensors cannot tell which: {'; or '.join(causes.values())}"
    elif replayer.lacking and kind_of(str(verdict.first_difference)) == "param":
        flags = " and ".join(replayer.lacking)
        verdict.explanation = f"rounding that the rule has enlarged; add {flags} for the update to be made again"


def _replayed(
    comparison: Comparison, replayer: Replayer, found: Mapping[str, Array], differing: list[str], after: int
) -> dict[str, str]:
    step = comparison.step
    tolerances = {key: figure["tolerance"] for key, figure in comparison.figures(comparison.dtype, step).items()}
    # The fault may have begun with this step, or after the last one compared, or unseen with the first.
    firsts = (step, after + 1, 1) if replayer.is_small else (step,)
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


def _unreduced(comparison: Comparison, verdict: Verdict) -> dict[str, str]:
    """The ranks' copies of each wrong gradient are terms of the right one, which nothing has added up."""
    file, pack, step = comparison.file, comparison.pack, comparison.step
    wrong = [key for key in verdict.differing if kind_of(key) == "grad"]
    if (
        not isinstance(file, RankFiles)
        or verdict.first_difference not in wrong
        or not set(wrong) <= set(verdict.drifted)
    ):
        return {}
    figures = comparison.figures(comparison.dtype, step)
    for word, is_mean in (("sum", False), ("mean", True)):
        reduced = Comparison(pack, file.reduced(is_mean), step, comparison.dtype, comparison.model).all_found(wrong)
        if all(distance(array, pack.read(step, key)) <= figures[key]["tolerance"] for key, array in reduced.items()):
            names = some([key.removeprefix("grad/") for key in wrong], 2)
            return {"unreduced_gradient": f"each rank keeps its own gradient of {names}; their {word} is the pack's"}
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
