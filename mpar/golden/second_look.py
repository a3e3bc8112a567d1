"""Before a step is failed: could the update have magnified rounding that has already passed?

Adam divides by a gradient's size. So if rounding turns the sign of one that is near zero, its weight moves a whole step
the other way, and later steps feel that. Other rules do the like. The reference is then worked out again from the
candidate's own tensors that have passed. The tolerances stay as they are.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mpar.golden import muon
from mpar.golden.comparison import Comparison
from mpar.golden.keys import kind_of
from mpar.golden.replay import Replayer, Values
from mpar.golden.verdict import Verdict


def second_look(comparison: Comparison, previous: Comparison | None, judge: Callable[[], Verdict]) -> Verdict | None:
    """A verdict that finds no difference, or None."""
    pack, step = comparison.pack, comparison.step
    if not pack.init.is_dir():
        return None
    replayer = Replayer(pack, comparison.rerunnable_model())
    if replayer.lacking:
        return None

    kinds = replayer.groups.kinds
    state = _own_state(previous, kinds) if previous and previous.step == step - 1 and replayer.is_small else {}
    if state:
        comparison.retaken = replayer.replay(replayer.own, range(step, step + 1), state)
    verdict = judge()

    given = _widened(comparison, ("grad", *kinds)) if _only_weights_differ(verdict) else {}
    if given:
        comparison.retaken |= replayer.weights_from(step, state, given)
        verdict = judge()

    rounded = muon.iterated_in_bfloat16(comparison, replayer, state) if _only_weights_differ(verdict) else {}
    if rounded:
        comparison.retaken |= rounded
        verdict = judge()

    verdict.bfloat16_muon = bool(rounded)
    verdict.restarted = bool(state)
    verdict.own_update = bool(given)
    return None if verdict.first_difference else verdict


def _only_weights_differ(verdict: Verdict) -> bool:
    return set(map(kind_of, verdict.differing)) == {"param"}


def _own_state(previous: Comparison, kinds: Sequence[str]) -> Values:
    """Empty unless the candidate gave all its weights."""
    if any(kind_of(key) == "param" for key in previous.candidate.absent):
        return {}
    return _widened(previous, ("param", *kinds))


def _widened(comparison: Comparison, kinds: tuple[str, ...]) -> Values:
    keys = [key for key in comparison.candidate.keys if kind_of(key) in kinds]
    return {key: array.astype(np.float64) for key, array in comparison.all_found(keys).items()}
