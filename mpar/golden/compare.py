"""Comparing a candidate with a pack, tensor by tensor, in the order of execution."""

import math
import sys
from pathlib import Path
from typing import Any

from mpar.arrays import is_half
from mpar.checkpoint.offline import open_any
from mpar.errors import UsageError, nearest
from mpar.files.pack import MANIFEST, Pack
from mpar.files.tensors import Tensors
from mpar.golden.diagnose import diagnose
from mpar.golden.keys import Candidate
from mpar.golden.tolerance import distance, measure
from mpar.golden.verdict import Verdict as Verdict
from mpar.nn import Model
from mpar.terminal.progress import progress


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
    candidate_path: Path,
    *,
    dtype: str | None = None,
    step: int = 1,
    strict: bool = False,
    model: Model | None = None,
) -> Verdict:
    """Without `dtype`: a pack's own precision, or the 16-bit type among a file's tensors, or float32."""
    pack, counts = Pack(pack_path), {}
    shapes = pack.step(step).tensors
    if (candidate_path / MANIFEST).exists():
        other = Pack(candidate_path)
        file: Tensors = other.step(step)
        dtype = dtype or ("float32" if other.options["exact"] and not pack.options["exact"] else other.options["dtype"])
        counts = _counts(other)
    else:
        file = open_any(candidate_path)
        dtype = dtype or next((i.dtype.name for i in file.tensors.values() if is_half(i.dtype)), "float32")
    if lacking := [key for key in pack.keys if key not in shapes]:
        raise UsageError(f"{pack.step(step).path} is damaged: it lacks {lacking[0]}")
    candidate = Candidate(file, {key: shapes[key].shape for key in pack.keys})
    keys = candidate.keys
    for key in keys:
        source, expected = candidate.sources[key], shapes[key].shape
        is_transposed = len(expected) == 2 and source.shape == expected[::-1]
        is_boxed_scalar = expected == () and source.shape == (1,)
        if source.shape != expected and not is_transposed and not is_boxed_scalar:
            raise UsageError(
                f"{file.path}: {source.key} has shape {list(source.shape)}, and the pack's has {list(expected)}"
            )
    verdict = Verdict(dtype, step, candidate.absent, candidate.unknown, strays=candidate.strays(), strict=strict)
    verdict.hint = nearest((verdict.strays or verdict.unknown)[0], verdict.absent) if verdict.unknown else ""
    if not keys:
        return verdict

    if dtype not in pack.manifest["tolerances"]:
        print(f"{pack_path} has no {dtype} tolerances; measuring them", file=sys.stderr)
    try:
        figures = (pack.manifest["tolerances"].get(dtype) or measure(pack, dtype, model))["steps"][str(step)]
        limits = {key: (float(figures[key]["norm"]), float(figures[key]["tolerance"])) for key in keys}
    except (KeyError, TypeError) as lack:
        raise UsageError(f"{pack_path / MANIFEST} is damaged: it lacks {lack}") from None
    with progress("comparing", sum(shapes[key].nbytes for key in keys)) as advance:
        for key in keys:
            (norm, tolerance), expected, found = limits[key], pack.read(step, key), candidate.read(key)
            found = found.reshape(()) if not expected.ndim else found
            if found.shape != expected.shape and not distance(found.T, expected) <= tolerance:
                raise UsageError(f"{file.path}: {key} has shape {list(found.shape)}, not {list(expected.shape)}")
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
            advance(expected.nbytes)
            del expected, found
    return verdict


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
