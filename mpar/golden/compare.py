"""Comparing a candidate with a pack, step by step, until one fails."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from mpar.arrays import is_half
from mpar.errors import UsageError, some
from mpar.files.pack import MANIFEST, Pack
from mpar.files.tensors import Tensors
from mpar.golden.blame import name_the_causes
from mpar.golden.blind_spots import blind_spots
from mpar.golden.candidates import open_candidate, steps_in
from mpar.golden.comparison import CACHE_BYTES, Comparison
from mpar.golden.keys import kind_of
from mpar.golden.memory import Cache
from mpar.golden.replay import PackCase
from mpar.golden.rerun import start_of
from mpar.golden.second_look import SecondLook
from mpar.golden.verdict import Verdict as Verdict
from mpar.nn import Model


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
    model: Model | None = None,
    optim: str | Path | None = None,
    before_the_search: Callable[[Verdict], bool] | None = None,
) -> Verdict:
    """The verdict on the first step that fails, or else on the last.

    Several paths are steps in a row. A folder that numbers its steps has all of them compared, and a file is step 1.
    Without `dtype`: a pack's own precision, or the 16-bit type among a file's tensors, or float32.
    `model` and `optim` are a user's own, without which the pack's steps cannot be run again.
    `before_the_search` is shown a verdict that has a difference, and says whether to look for its cause.
    """
    pack = Pack(Path(pack_path), str(optim) if optim else None)
    paths = [Path(candidate_path)] if isinstance(candidate_path, str | Path) else list(map(Path, candidate_path))
    counts, steps = {}, _steps(pack, paths, step)
    if (paths[0] / MANIFEST).exists():
        other = Pack(paths[0])
        dtype = dtype or ("float32" if other.options["exact"] and not pack.options["exact"] else other.options["dtype"])
        counts = _counts(other)
    cache = Cache(CACHE_BYTES)
    comparisons: dict[int, Comparison] = {}

    def opened(number: int) -> Comparison:
        nonlocal dtype
        file = steps[number]()
        dtype = dtype or next((i.dtype.name for i in file.tensors.values() if is_half(i.dtype)), "float32")
        return Comparison(pack, file, number, dtype, model, cache)

    for number in sorted(steps):
        comparisons[number] = opened(number)
        verdict = comparisons[number].verdict(strict, counts, _second_look(comparisons, number, paths[0]))
        if not verdict.ok:
            break
    verdict.bfloat16_muon &= not verdict.first_difference  # it says why a Muon has passed
    verdict.steps = [number for number in sorted(steps) if number <= verdict.step]
    verdict.blind_spots = blind_spots(pack, verdict.steps, set(map(kind_of, verdict.tensors)))
    if verdict.first_difference and (before_the_search is None or before_the_search(verdict)):
        with suppress(UsageError):  # a later step's files may be incomplete, since no verdict needed them
            for number in sorted(steps.keys() - comparisons.keys()):
                comparisons[number] = opened(number)
        name_the_causes(dict(sorted(comparisons.items())), verdict)
    return verdict


def _second_look(comparisons: dict[int, Comparison], step: int, path: Path) -> SecondLook | None:
    """It adds the step before to `comparisons`, if it comes to need that."""
    current = comparisons[step]

    def case() -> PackCase:
        if step - 1 not in comparisons and (before := _step_before(current, path)):
            comparisons[step - 1] = before
        found = {number: comparisons[number].as_found() for number in sorted(comparisons)}
        return PackCase(current.pack, current.rerunnable_model(), found)

    return SecondLook(case, step, partial(current.figures, current.dtype)) if current.pack.init.is_dir() else None


def _step_before(comparison: Comparison, path: Path) -> Comparison | None:
    """When one step is picked from a folder, the second look may use the step before it, if that agrees."""
    pack, number = comparison.pack, comparison.step - 1
    if (path / MANIFEST).exists():
        open_file: Callable[[], Tensors] | None = partial(open_candidate, path, number)
    else:
        open_file = steps_in(path, start_of(pack)[0]).get(number)
    if number < 1 or not open_file:
        return None
    try:
        before = Comparison(pack, open_file(), number, comparison.dtype, comparison.model, comparison.cache)
        return before if before.verdict(strict=False, counts={}).ok else None
    except UsageError:  # that step was not asked for, so its files may be incomplete
        return None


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
