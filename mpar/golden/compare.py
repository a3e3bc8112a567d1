"""Comparing a candidate with a pack, tensor by tensor, in the order of execution."""

import math
import statistics
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mpar.arrays import dtype_named, is_half
from mpar.errors import UsageError, nearest, some
from mpar.files.progress import progress
from mpar.files.tensors import Tensors
from mpar.golden.diagnose import diagnose
from mpar.golden.pack import MANIFEST, Pack
from mpar.golden.tolerance import distance, measure
from mpar.interop import open_tensors


@dataclass
class Verdict:
    dtype: str
    step: int
    absent: list[str]
    unknown: list[str]
    first_difference: str | None = None
    looks_like: str | None = None
    # For each key compared: its relative error, its tolerance likewise, and the share of that used.
    tensors: dict[str, dict[str, float]] = field(default_factory=dict)
    hint: str = ""

    @property
    def differing(self) -> list[str]:
        return [key for key, found in self.tensors.items() if not found["share"] <= 1]

    @property
    def ok(self) -> bool:
        return bool(self.tensors) and self.first_difference is None

    @property
    def resolution(self) -> tuple[float, float] | None:
        """The smallest relative error that would have shown: in the median tensor, and in every one."""
        limits = [found["relative_tolerance"] for found in self.tensors.values() if 0 < found["relative_tolerance"] < 1]
        return (statistics.median(limits), max(limits)) if limits else None

    def json(self) -> dict[str, Any]:
        tensors = {
            key: {k: v if math.isfinite(v) else None for k, v in found.items()} for key, found in self.tensors.items()
        }
        derived = {"ok": self.ok, "compared": len(tensors), "differing": self.differing, "resolution": self.resolution}
        return derived | asdict(self) | {"tensors": tensors}

    def text(self) -> str:
        count = f"{len(self.tensors)} tensors of step {self.step}"
        if not self.tensors:
            lines = ["FAIL: nothing was compared, as the candidate has none of the pack's keys"]
        elif key := self.first_difference:
            found, before = self.tensors[key], list(self.tensors).index(key)
            size = f"error {found['relative_error']:.2e} of its norm, {found['share']:.3g} times its tolerance"
            lines = [
                f"FAIL: {key} is the first difference that {self.dtype} rounding cannot explain",
                f"  size        {size if math.isfinite(found['share']) else 'beyond any tolerance'}",
                f"  looks like  {self.looks_like}",
                f"  before it   {before} agree"
                + (f", the last being {list(self.tensors)[before - 1]}" if before else ""),
                f"  in all      {len(self.differing)} of {count} differ",
            ]
        else:
            worst = max(self.tensors, key=lambda key: self.tensors[key]["share"])
            lines = [f"PASS: {count} agree to within {self.dtype} rounding"]
            lines.append(f"  closest     {worst} used {self.tensors[worst]['share']:.0%} of its tolerance")
            if self.resolution:
                typical, everywhere = self.resolution
                lines.append(
                    f"  resolution  a relative error of {typical:.1e} shows in most tensors, {everywhere:.1e} in all"
                )
            if is_half(dtype_named(self.dtype)):
                lines.append("  advice      smaller faults hide in this precision; run the candidate again in float32")
        if self.absent:
            lines.append(f"  absent      {len(self.absent)} of the pack's keys: {some(self.absent, 4)}")
        if self.unknown:
            lines.append(
                f"  unknown     {len(self.unknown)} of the candidate's keys: {some(self.unknown, 4)}{self.hint}"
            )
        return "\n".join(lines)


def _counts(pack: Pack) -> dict[str, int]:
    layout, options = pack.manifest["layout"], pack.options
    counts = {f"the {axis} degree": layout[axis] for axis in ("tp", "pp", "sharding", "dp")}
    counts["the number of replicas"] = layout["dp"] * layout["sharding"] * (min(layout["dp"], layout["sharding"]) > 1)
    return counts | {"the number of micro-batches": options["gradient_accumulation_steps"]}


def compare(pack_path: Path, candidate_path: Path, *, dtype: str | None = None, step: int = 1) -> Verdict:
    """Without `dtype`: a pack's own precision, or the 16-bit type among a file's tensors, or float32."""
    pack, counts = Pack(pack_path), {}
    shapes = pack.step(step).tensors
    if (candidate_path / MANIFEST).exists():
        other = Pack(candidate_path)
        candidate: Tensors = other.step(step)
        dtype = dtype or ("float32" if other.options["exact"] and not pack.options["exact"] else other.options["dtype"])
        counts = _counts(other)
    else:
        candidate = open_tensors(candidate_path)
        dtype = dtype or next((i.dtype.name for i in candidate.tensors.values() if is_half(i.dtype)), "float32")
    # A checkpoint has its weights under their bare names, and the better ones under master/.
    names = {
        f"param/{key.removeprefix('master/')}": key for key in sorted(candidate.tensors, key=lambda k: "master/" in k)
    }
    names = {key: names[key] for key in pack.keys if key in names} | {k: k for k in pack.keys if k in candidate.tensors}
    keys = [key for key in pack.keys if key in names]
    for key in keys:
        if key not in shapes:
            raise UsageError(f"{pack.step(step).path} is damaged: it lacks {key}")
        shape, expected = candidate.tensors[names[key]].shape, shapes[key].shape
        if shape not in (expected, expected[::-1] if len(expected) == 2 else (1,) * (not expected) or expected):
            raise UsageError(
                f"{candidate.path}: {names[key]} has shape {list(shape)}, and the pack's has {list(expected)}"
            )
    unknown = [key for key in candidate.tensors if key not in names.values() and f"param/{key}" not in names]
    verdict = Verdict(dtype, step, [key for key in pack.keys if key not in names], unknown)
    verdict.hint = nearest(unknown[0], verdict.absent) if unknown else ""
    if not keys:
        return verdict

    if dtype not in pack.manifest["tolerances"]:
        print(f"{pack_path} has no {dtype} tolerances; measuring them", file=sys.stderr)
    try:
        figures = (pack.manifest["tolerances"].get(dtype) or measure(pack, dtype))["steps"][str(step)]
        limits = {key: (float(figures[key]["norm"]), float(figures[key]["tolerance"])) for key in keys}
    except (KeyError, TypeError) as lack:
        raise UsageError(f"{pack_path / MANIFEST} is damaged: it lacks {lack}") from None
    with progress("comparing", sum(shapes[key].nbytes for key in keys)) as advance:
        for key in keys:
            (norm, tolerance), expected, found = limits[key], pack.read(step, key), candidate.read(names[key])
            found = found.reshape(()) if not expected.ndim else found
            if found.shape != expected.shape and not distance(found.T, expected) <= tolerance:
                raise UsageError(f"{candidate.path}: {key} has shape {list(found.shape)}, not {list(expected.shape)}")
            error = distance(found, expected) if found.shape == expected.shape else math.inf
            share = error / tolerance if tolerance else math.inf if error else 0.0
            relative = [value / norm if norm else math.inf if value else 0.0 for value in (error, tolerance)]
            verdict.tensors[key] = {"relative_error": relative[0], "relative_tolerance": relative[1], "share": share}
            if not share <= 1 and not verdict.first_difference:
                twin = _twin(pack, step, key, found, figures)
                verdict.first_difference = key
                verdict.looks_like = f"the pack's {twin}" if twin else diagnose(expected, found, tolerance, counts)
            advance(expected.nbytes)
            del expected, found
    return verdict


def _twin(pack: Pack, step: int, key: str, found: Any, figures: dict[str, dict[str, float]]) -> str | None:
    """Another tensor of the pack that the candidate has put under this key."""
    norm, shapes, kind = distance(found), pack.step(step).tensors, key.partition("/")[0]
    for other, figure in figures.items():
        alike = other != key and other.startswith(f"{kind}/") and shapes[other].shape == found.shape
        near = norm and abs(figure["norm"] - norm) <= figure["tolerance"] + norm * 1e-3
        if alike and near and distance(found, pack.read(step, other)) <= figure["tolerance"]:
            return other
    return None
