"""Comparing a candidate with a pack, step by step, until one fails."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Literal

from mpar.arrays import is_half
from mpar.errors import UsageError, some
from mpar.files.pack import MANIFEST, Pack
from mpar.files.tensors import Tensors
from mpar.golden.judge import judge
from mpar.golden.keys import kind_of
from mpar.golden.packs.blind_spots import blind_spots
from mpar.golden.packs.candidates import open_candidate, steps_in
from mpar.golden.packs.case import PackCase
from mpar.golden.packs.explain import explain, twin
from mpar.golden.rerun import start_of
from mpar.golden.verdict import Verdict
from mpar.nn import Model

Files = dict[int, Callable[[], Tensors]]  # what opens each of a candidate's steps


def _counts(pack: Pack) -> dict[str, int]:
    layout, options = pack.manifest["layout"], pack.options
    counts = {
        f"the {axis} degree": layout[axis] for axis in ("tp", "pp", "sharding", "dp", "cp", "ep") if axis in layout
    }
    if layout["dp"] > 1 and layout["sharding"] > 1:
        counts["the number of replicas"] = layout["dp"] * layout["sharding"]
    return counts | {"the number of micro-batches": options["gradient_accumulation_steps"]}


def compare(
    pack_path: str | Path,
    candidate_path: str | Path | Sequence[str | Path],
    *,
    dtype: str | None = None,
    step: int | Literal["all"] | None = None,
    strict: bool = False,
    needs: Collection[str] = (),
    model: Model | None = None,
    optim: str | Path | None = None,
    before_the_search: Callable[[Verdict], bool] | None = None,
) -> Verdict:
    """The verdict on the first step that fails, or else on the last.

    Several paths are steps in a row. A pack or a folder of steps has all of them compared, and a file is step 1.
    Without `dtype`: a pack's own precision, or a 16-bit type that many of a file's tensors have, or float32.
    With `needs`, the verdict is incomplete unless the candidate has every step, and in each all keys of those kinds.
    `model` and `optim` are a user's own, without which the pack's steps cannot be run again.
    `before_the_search` is shown a verdict that has a difference, and says whether to look for its cause.
    """
    pack = Pack(Path(pack_path), str(optim) if optim else None)
    paths = [Path(candidate_path)] if isinstance(candidate_path, str | Path) else list(map(Path, candidate_path))
    files: Files = {number: cache(each) for number, each in sorted(_steps(pack, paths, step).items())}
    first, counts = min(files), {}
    if (paths[0] / MANIFEST).exists():
        other = Pack(paths[0])
        dtype = dtype or ("float32" if other.options["exact"] and not pack.options["exact"] else other.options["dtype"])
        counts = _counts(other)
    case = PackCase(pack, files, dtype or _precision_of(files[first]()), model, strict)
    case.counts = counts

    verdict = judge(case, files)
    if verdict.first_difference and verdict.step == first > 1 and _find_its_start(case, paths[0], first):
        verdict = judge(case, files)
    if first > 1 and not case.steps[first - 1].keys:
        case.steps[first - 1] = case.empty(first - 1)  # a start that was only estimated is no evidence of a cause

    verdict.blind_spots = blind_spots(pack, verdict.steps, set(map(kind_of, verdict.tensors)))
    if verdict.first_difference:
        verdict.bfloat16_muon = False  # it says why a Muon has passed
        verdict.looks_like = twin(case, verdict.step, verdict.first_difference) or verdict.looks_like
        if before_the_search is None or before_the_search(verdict):
            explain(case, verdict)
    elif needs:
        _doubt_what_is_missing(case, verdict, needs)
    return verdict


def _doubt_what_is_missing(case: PackCase, verdict: Verdict, needs: Collection[str]) -> None:
    """A lone pack passes on whatever a candidate has. A suite's case does so only if its fault could not hide."""
    for kind in needs:
        for number in verdict.steps:
            if lacking := [key for key in case.candidates[number].absent if kind_of(key) == kind]:
                verdict.doubt("gradients" if kind == "grad" else "update", f"step {number} lacks {some(lacking, 1)}")
                break
    if missing := case.steps.keys() - verdict.steps:
        verdict.doubt("steps", f"it lacks step {some(sorted(missing))}")


def _precision_of(file: Tensors) -> str:
    """One 16-bit tensor among wider ones is no sign that the step was computed so, and must not loosen the rest."""
    by_kind = defaultdict(list)
    for key, info in file.tensors.items():
        by_kind[key.rpartition("/")[0]].append(info.dtype)
    for dtypes in by_kind.values():
        narrow = [dtype.name for dtype in dtypes if is_half(dtype)]
        if 4 * len(narrow) > len(dtypes) and (len(narrow) > 1 or len(file.tensors) == 1):
            return narrow[0]
    return "float32"


def _find_its_start(case: PackCase, path: Path, number: int) -> bool:
    """For a later step that was picked: the candidate's step before it, if that agrees; or else its weights undone."""
    before = number - 1
    files = {before: partial(open_candidate, path, before)} if (path / MANIFEST).exists() else None
    with suppress(UsageError):  # that step was not asked for, so its files may be incomplete
        if file := (files or steps_in(path, start_of(case.pack)[0])).get(before):
            case.steps[before] = case.open(before, file())
            if not judge(case, [before]).differing:
                return True
    case.candidates.pop(before, None)
    case.steps[before] = case.empty(before)
    can_be_undone = case.steps[number].has_all("param") and case.pack.init.is_dir()
    if can_be_undone:
        case.steps[before] = case.undone(number)
    return can_be_undone


def _steps(pack: Pack, paths: Sequence[Path], step: int | str | None) -> Files:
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
    if not isinstance(step, int) and len(paths) == 1 and (paths[0] / MANIFEST).exists():
        paths = [paths[0]] * min(len(each.manifest["steps"]) for each in (pack, Pack(paths[0])))
    first = step if isinstance(step, int) else 1
    pack.step(first + len(paths) - 1)  # which refuses one that the pack lacks
    return {number: partial(open_candidate, path, number) for number, path in enumerate(paths, start=first)}
