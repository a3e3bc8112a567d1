"""Comparing a candidate with a pack, tensor by tensor, in the order of execution."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array, is_half
from mpar.errors import UsageError, nearest, some
from mpar.files.pack import MANIFEST, Pack
from mpar.files.tensors import Tensors
from mpar.files.text import read_json
from mpar.golden.blind_spots import blind_spots
from mpar.golden.candidates import open_candidate, steps_in
from mpar.golden.causes import explanations
from mpar.golden.diagnose import diagnose
from mpar.golden.evidence import Evidence
from mpar.golden.keys import Candidate, kind_of
from mpar.golden.replay import Replayer
from mpar.golden.rerun import start_of
from mpar.golden.shapes import readings
from mpar.golden.tolerance import distance, measure
from mpar.golden.verdict import Verdict as Verdict
from mpar.nn import Model
from mpar.sources.models import find_model
from mpar.sources.user_model import is_users
from mpar.terminal.progress import progress

FIGURES = ("norm", "error", "tolerance")
MOST_TO_RERUN = 2**23  # parameters, for a fault that has to be replayed over several steps


def _counts(pack: Pack) -> dict[str, int]:
    layout, options = pack.manifest["layout"], pack.options
    counts = {
        f"the {axis} degree": layout[axis] for axis in ("tp", "pp", "sharding", "dp", "cp", "ep") if axis in layout
    }
    if layout["dp"] > 1 and layout["sharding"] > 1:
        counts["the number of replicas"] = layout["dp"] * layout["sharding"]
    return counts | {"the number of micro-batches": options["gradient_accumulation_steps"]}


def compare(
    pack_path: Path,
    candidate_path: Path | Sequence[Path],
    *,
    dtype: str | None = None,
    step: int | Literal["all"] | None = None,
    strict: bool = False,
    model: Model | None = None,
) -> Verdict:
    """The verdict on the first step that fails, or else on the last.

    Several paths are steps in a row. A folder that numbers its steps has all of them compared, and a file is step 1.
    Without `dtype`: a pack's own precision, or the 16-bit type among a file's tensors, or float32.
    """
    pack, paths = Pack(pack_path), [candidate_path] if isinstance(candidate_path, Path) else list(candidate_path)
    counts, steps = {}, _steps(pack, paths, step)
    if (paths[0] / MANIFEST).exists():
        other = Pack(paths[0])
        dtype = dtype or ("float32" if other.options["exact"] and not pack.options["exact"] else other.options["dtype"])
        counts = _counts(other)
    done: list[int] = []
    previous: _Comparison | None = None
    for number, open_file in sorted(steps.items()):
        file = open_file()
        dtype = dtype or next((i.dtype.name for i in file.tensors.values() if is_half(i.dtype)), "float32")
        comparison = _Comparison(pack, file, number, dtype, model)
        verdict = comparison.verdict(strict, counts)
        if verdict.first_difference and previous and comparison.restart_from(previous):
            again = comparison.verdict(strict, counts)
            if not again.first_difference:
                verdict, again.restarted = again, True
        if verdict.first_difference:
            comparison.name_the_cause(verdict, after=done[-1] if done else 0)
        done.append(number)
        previous = comparison
        if not verdict.ok:
            break
    verdict.steps = done
    verdict.blind_spots = blind_spots(pack, done, set(map(kind_of, verdict.tensors)))
    return verdict


def _steps(pack: Pack, paths: Sequence[Path], step: int | str | None) -> dict[int, Callable[[], Tensors]]:
    numbered = steps_in(paths[0], start_of(pack)[0]) if len(paths) == 1 else {}
    if numbered:
        wanted = [step] if isinstance(step, int) else numbered
        for number in wanted:
            if number not in numbered or str(number) not in pack.manifest["steps"]:
                have = f"{paths[0]} has step(s) {some(sorted(numbered), 8)}"
                raise UsageError(
                    f"{have}, and the pack 1 to {len(pack.manifest['steps'])}; --step picks one that both have"
                )
        return {number: numbered[number] for number in wanted}
    if step == "all" and len(paths) == 1 and (paths[0] / MANIFEST).exists():
        paths = [paths[0]] * len(Pack(paths[0]).manifest["steps"])
    first = step if isinstance(step, int) else 1
    return {number: partial(open_candidate, path, number) for number, path in enumerate(paths, start=first)}


class _Comparison:
    """Of one step."""

    def __init__(self, pack: Pack, file: Tensors, step: int, dtype: str, model: Model | None) -> None:
        self.pack = pack
        self.file = file
        self.step = step
        self.dtype = dtype
        self.model = model
        self.infos = pack.step(step).tensors
        self.restarted: Mapping[str, Array] = {}  # in place of the pack's tensors
        if lacking := [key for key in pack.keys if key not in self.infos]:
            raise UsageError(f"{pack.step(step).path} is damaged: it lacks {lacking[0]}")
        self.candidate = Candidate(file, {key: self.infos[key].shape for key in pack.keys})
        self.vocab = next(self.infos[key].shape[0] for key in pack.keys if kind_of(key) == "param")
        for key, source in self.candidate.sources.items():
            expected = self.infos[key].shape
            is_transposed = len(expected) == 2 and source.shape == expected[::-1]
            if not is_transposed and not readings(np.broadcast_to(0, source.shape), key, expected, self.vocab):
                raise UsageError(
                    f"{file.path}: {source.key} has shape {list(source.shape)}, and the pack's has {list(expected)}"
                )

    def _figures(self, dtype: str, step: int) -> dict[str, dict[str, float]]:
        tolerances = self.pack.manifest["tolerances"]
        if dtype not in tolerances:
            print(f"{self.pack.folder} has no {dtype} tolerances; measuring them", file=sys.stderr)
            tolerances[dtype] = measure(self.pack, dtype, self.model)
        try:
            figures = tolerances[dtype]["steps"][str(step)]
            return {key: {name: float(figures[key][name]) for name in FIGURES} for key in self.pack.keys}
        except (KeyError, TypeError) as lack:
            raise UsageError(f"{self.pack.folder / MANIFEST} is damaged: it lacks {lack}") from None

    def _found(self, key: str, expected: Array) -> Array:
        """In the pack's shape, unless it is transposed."""
        stored = self.candidate.read(key)
        ways = readings(stored, key, expected.shape, self.vocab) or [stored]
        return min(ways, key=lambda way: distance(way, expected)) if len(ways) > 1 else ways[0]

    def verdict(self, strict: bool, counts: Mapping[str, int]) -> Verdict:
        candidate, pack, step = self.candidate, self.pack, self.step
        verdict = Verdict(
            self.dtype, step, candidate.absent, candidate.unknown, strays=candidate.strays(), strict=strict
        )
        verdict.hint = nearest((verdict.strays or verdict.unknown)[0], verdict.absent) if verdict.unknown else ""
        if not candidate.keys:
            return verdict
        figures = self._figures(self.dtype, step)
        with progress("comparing", sum(self.infos[key].nbytes for key in candidate.keys)) as advance:
            for key in candidate.keys:
                norm, tolerance = figures[key]["norm"], figures[key]["tolerance"]
                expected = self.restarted[key] if key in self.restarted else pack.read(step, key)
                found = self._found(key, expected)
                if found.shape != expected.shape and not distance(found.T, expected) <= tolerance:
                    raise UsageError(
                        f"{self.file.path}: {key} has shape {list(found.shape)}, not {list(expected.shape)}"
                    )
                error = distance(found, expected) if found.shape == expected.shape else math.inf
                share = _ratio(error, tolerance)
                verdict.tensors[key] = {
                    "relative_error": _ratio(error, norm),
                    "relative_tolerance": _ratio(tolerance, norm),
                    "share": share,
                }
                if not share <= 1 and not verdict.first_difference:
                    twin = _twin(pack, step, key, found, figures)
                    verdict.first_difference = key
                    verdict.looks_like = f"the pack's {twin}" if twin else diagnose(expected, found, tolerance, counts)
                if gap := getattr(self.file, "gaps", {}).get(candidate.sources[key].key):
                    verdict.replicas[key] = {"ranks": gap[1:], "share": min(_ratio(gap[0], tolerance), 1e300)}
                advance(expected.nbytes)
                del expected, found
        return verdict

    def _rerunnable_model(self) -> Model | None:
        if self.model or is_users(read_json(self.pack.folder / "init" / "config.json")):
            return self.model
        return find_model(str(self.pack.folder / "init")).model

    def restart_from(self, previous: "_Comparison") -> bool:
        """Take this step again from the candidate's own last state, if it gave one.

        That state passed. But Adam can turn a tiny gradient's rounding into a weight's error that later steps feel.
        """
        state = [key for key in previous.candidate.keys if kind_of(key) in ("param", "exp_avg", "exp_avg_sq")]
        weights = {key for key in self.pack.keys if kind_of(key) == "param"}
        if previous.step != self.step - 1 or not weights <= set(state) or not (self.pack.folder / "init").is_dir():
            return False
        model = self._rerunnable_model()
        if not model or model.size > MOST_TO_RERUN:
            return False
        replayer = Replayer(self.pack, model)
        own = {key: previous._found(key, self.pack.read(previous.step, key)).astype(np.float64) for key in state}
        self.restarted = replayer.replay(replayer.own, range(self.step, self.step + 1), own)
        return True

    def name_the_cause(self, verdict: Verdict, after: int) -> None:
        """Step `after` is the last that is known to agree, or 0."""
        if not all(math.isfinite(verdict.tensors[key]["share"]) for key in verdict.differing):
            return  # other tokens, a transpose or a NaN, which the pattern has named
        if not (self.pack.folder / "init").is_dir():
            return
        found = {key: self._found(key, self.pack.read(self.step, key)) for key in self.candidate.keys}
        causes = self._another_step(found) or self._replayed(found, verdict.differing, after)
        if not causes and not after:  # a lower precision would have shown in the earlier step too
            causes = self._precision(found)
        if len(causes) == 1:
            ((verdict.cause, verdict.explanation),) = causes.items()
        elif causes:
            verdict.explanation = f"these tensors cannot tell which: {'; or '.join(causes.values())}"

    def _replayed(self, found: Mapping[str, Array], differing: list[str], after: int) -> dict[str, str]:
        model = self._rerunnable_model()
        replayer, figures = Replayer(self.pack, model), self._figures(self.dtype, self.step)
        tolerances = {key: figures[key]["tolerance"] for key in figures}
        # The fault may have begun with this step, or after the last one compared, or unseen with the first.
        firsts = (self.step, after + 1, 1) if model and model.size <= MOST_TO_RERUN else (self.step,)
        for first in dict.fromkeys(firsts):
            if guesses := explanations(Evidence(replayer, range(first, self.step + 1), found, tolerances, differing)):
                return {guess.cause: guess.words for guess in guesses}
        return {}

    def _another_step(self, found: Mapping[str, Array]) -> dict[str, str]:
        for step in map(int, self.pack.manifest["steps"]):
            figures = self._figures(self.dtype, step)
            if all(distance(a, self.pack.read(step, key)) <= figures[key]["tolerance"] for key, a in found.items()):
                return {"wrong_step": f"these are the tensors of step {step}; give --step {step}"}
        return {}

    def _precision(self, found: Mapping[str, Array]) -> dict[str, str]:
        """A small fault passes in a lower precision too. So the errors must be of that rounding's size everywhere."""
        errors = {key: distance(array, self.pack.read(self.step, key)) for key, array in found.items()}
        for dtype in ("float32", "float16", "bfloat16"):
            if SIGNIFICANT_BITS[dtype] >= SIGNIFICANT_BITS[self.dtype] or dtype not in self.pack.manifest["tolerances"]:
                continue
            figures = self._figures(dtype, self.step)
            sizable = [key for key, array in found.items() if array.size > 16 and figures[key]["error"]]
            if len(sizable) < 4 or any(errors[key] > figures[key]["tolerance"] for key in found):
                continue
            if np.quantile([errors[key] / figures[key]["error"] for key in sizable], 0.25) > 0.25:
                return {"precision": f"it is what {dtype} rounding gives; if that is meant, add --dtype {dtype}"}
        return {}


def _ratio(part: float, whole: float) -> float:
    """Nothing out of nothing is 0, and anything more out of nothing is infinite."""
    if whole:
        return part / whole
    return math.inf if part else 0.0


def _twin(pack: Pack, step: int, key: str, found: Any, figures: dict[str, dict[str, float]]) -> str | None:
    """Another tensor of the pack that the candidate has put under this key."""
    norm, shapes, kind = distance(found), pack.step(step).tensors, key.partition("/")[0]
    for other, figure in figures.items():
        alike = other != key and other.startswith(f"{kind}/") and shapes[other].shape == found.shape
        near = norm and abs(figure["norm"] - norm) <= figure["tolerance"] + norm * 1e-3
        if alike and near and distance(found, pack.read(step, other)) <= figure["tolerance"]:
            return other
    return None
