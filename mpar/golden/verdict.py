"""The outcome of a comparison, with an account of what it covered and of how small an error it could have seen."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from mpar.arrays import dtype_named, is_half
from mpar.errors import some
from mpar.golden.keys import count_by_kind, kind_of


def ratio(part: float, whole: float) -> float:
    """Nothing out of nothing is 0, and anything more out of nothing is infinite."""
    if whole:
        return part / whole
    return math.inf if part else 0.0


@dataclass
class Verdict:
    dtype: str
    step: int
    absent: list[str]  # the pack's keys that the candidate lacks
    unknown: list[str]  # the candidate's keys that the pack lacks
    first_difference: str | None = None
    looks_like: str | None = None
    # For each key compared: its relative error, its tolerance likewise, and the share of that used.
    tensors: dict[str, dict[str, float]] = field(default_factory=dict)
    hint: str = ""
    strays: list[str] = field(default_factory=list)  # unknown keys that may be absent ones under other names
    strict: bool = False
    cause: str | None = None
    explanation: str | None = None  # the cause in words; or, with no cause, those that the tensors cannot tell apart
    blind_spots: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # those compared, of which `step` is the last
    restarted: bool = False  # the step agrees when taken from the candidate's own last state, and not otherwise
    own_update: bool = False  # its weights agree with an update from its own gradients or moments, and not otherwise
    # For each key whose copies are not the same bits: two of the ranks, and their distance as a share of the tolerance.
    replicas: dict[str, dict[str, Any]] = field(default_factory=dict)
    bfloat16_muon: bool = False  # its Muon agrees if that is taken to iterate in bfloat16, and not otherwise
    causes: list[str] = field(default_factory=list)  # `cause`, and those of any further differences
    # Only a recording has these.
    conventions: list[str] = field(default_factory=list)  # its choices among ways that are all right
    unchecked: list[str] = field(default_factory=list)  # what could not be judged, and why

    def measure(self, key: str, error: float, norm: float, tolerance: float) -> bool:
        """Take one tensor into the verdict. Does it agree?"""
        share = ratio(error, tolerance)
        self.tensors[key] = {
            "relative_error": ratio(error, norm),
            "relative_tolerance": ratio(tolerance, norm),
            "share": share,
        }
        return share <= 1

    @property
    def drifted(self) -> list[str]:
        """The keys whose copies differ by more than rounding."""
        return [key for key, found in self.replicas.items() if found["share"] > 1]

    @property
    def differing(self) -> list[str]:
        return [key for key, found in self.tensors.items() if not found["share"] <= 1]

    @property
    def coverage(self) -> dict[str, tuple[int, int]]:
        """For each kind of key, how many were compared and how many the pack has."""
        return count_by_kind(list(self.tensors), [*self.tensors, *self.absent])

    @property
    def gaps(self) -> list[str]:
        """The absent keys of the kinds that the candidate has."""
        kinds = set(map(kind_of, self.tensors))
        return [key for key in self.absent if kind_of(key) in kinds]

    @property
    def ok(self) -> bool:
        is_covered = bool(self.tensors) and not self.strays and not (self.strict and self.gaps)
        return is_covered and self.first_difference is None and not self.drifted

    @property
    def unresolved(self) -> list[str]:
        """The tensors whose tolerance is as large as they are, so that even zeros in their place would pass."""
        return [key for key, found in self.tensors.items() if found["relative_tolerance"] >= 1]

    @property
    def resolution(self) -> tuple[float, float] | None:
        """The smallest relative error that would have shown: in the median tensor, and in every one that is not 0."""
        limits = self._limits(below=math.inf)
        return (statistics.median(limits), max(limits)) if limits else None

    def _limits(self, below: float) -> list[float]:
        limits = (found["relative_tolerance"] for found in self.tensors.values())
        return [limit for limit in limits if 0 < limit < below]

    def json(self) -> dict[str, Any]:
        tensors = {
            key: {k: v if math.isfinite(v) else None for k, v in found.items()} for key, found in self.tensors.items()
        }
        derived = {"ok": self.ok, "compared": len(tensors), "differing": self.differing, "coverage": self.coverage}
        derived |= {"resolution": self.resolution, "unresolved": self.unresolved}
        return derived | asdict(self) | {"tensors": tensors}

    def text(self) -> str:
        count = f"{len(self.tensors)} tensors of step {self.step}"
        if not self.tensors:
            headline, details = "FAIL: nothing was compared, as the candidate has none of the pack's keys", {}
        elif self.first_difference:
            headline = (
                f"FAIL: {self.first_difference} is the first difference that {self.dtype} rounding cannot explain"
            )
            details = self._difference(self.first_difference) | {"in all": f"{len(self.differing)} of {count} differ"}
        elif self.drifted:
            headline, details = f"FAIL: replicas differ, though the first copies of {count} agree", {}
            details = {"cause": str(self.explanation)} if self.cause else {}
        elif self.strays:
            headline = f"FAIL: {len(self.strays)} of the candidate's tensors were not compared, though {count} agree"
            details = {"because": f"the pack has no {some(self.strays, 2)}; use its names, or leave these out"}
        elif self.strict and self.gaps:
            headline = f"FAIL: --strict, and the candidate lacks {len(self.gaps)} keys, though {count} agree"
            details = {"it lacks": some(self.gaps, 4)}
        else:
            headline, details = f"PASS: {count} agree to within {self.dtype} rounding", self._margins()
        if self.replicas:
            keys = self.drifted or list(self.replicas)
            ranks, size = self.replicas[keys[0]]["ranks"], "by more than" if self.drifted else "within"
            details["replicas"] = (
                f"{len(keys)} differ, {size} rounding; first {keys[0]}, on ranks {ranks[0]} and {ranks[1]}"
            )
        if len(self.steps) > 1:
            details["earlier"] = f"step(s) {some(self.steps[:-1], 8)} passed"
        if self.restarted:
            details["taken from"] = f"the candidate's own state after step {self.step - 1}"
        if self.own_update:
            details["weights"] = "and their state are those that the candidate's own gradients or moments give"
        if self.bfloat16_muon:
            details["Muon"] = "iterates in bfloat16, as PyTorch's does; its updates are judged to that precision"
        if self.tensors and self.absent:
            details["covered"] = ", ".join(f"{kind} {n}/{total}" for kind, (n, total) in self.coverage.items() if n)
        if self.absent:
            details["absent"] = f"{len(self.absent)} of the pack's keys: {some(self.absent, 4)}"
        if self.unknown:
            details["unknown"] = f"{len(self.unknown)} of the candidate's keys: {some(self.unknown, 4)}{self.hint}"
        lines = [headline, *(f"  {label:12}{line}" for label, line in details.items())]
        lists = {
            "convention": self.conventions,
            "unchecked": self.unchecked,
            "blind to": self.blind_spots if self.ok else [],
        }
        for label, items in lists.items():
            lines += [f"  {'' if number else label:12}{item}" for number, item in enumerate(items)]
        return "\n".join(lines)

    def cause_text(self) -> str:
        """To follow a `text` that was printed before the search."""
        if self.cause:
            return f"  {'cause':12}{self.explanation}"
        return f"  {'cause':12}none found" + (f"\n  {'or':12}{self.explanation}" if self.explanation else "")

    def _difference(self, key: str) -> dict[str, str]:
        found, keys = self.tensors[key], list(self.tensors)
        size = f"error {found['relative_error']:.2e} of its norm, {found['share']:.3g} times its tolerance"
        before = keys.index(key)
        return {
            "size": size if math.isfinite(found["share"]) else "beyond any tolerance",
            **({"cause": str(self.explanation)} if self.cause else {"looks like": str(self.looks_like)}),
            **({"or": self.explanation} if self.explanation and not self.cause else {}),
            "before it": f"{before} agree" + (f", the last being {keys[before - 1]}" if before else ""),
        }

    def _margins(self) -> dict[str, str]:
        worst = max(self.tensors, key=lambda key: self.tensors[key]["share"])
        lines = {"closest": f"{worst} used {self.tensors[worst]['share']:.0%} of its tolerance"}
        unresolved = self.unresolved
        if self.resolution and (limits := self._limits(below=1)):
            rest = f"the other {len(self.tensors) - len(unresolved)}" if unresolved else "all"
            typical = f"a relative error of {self.resolution[0]:.1e} shows in most tensors"
            lines["resolution"] = f"{typical}, {max(limits):.1e} in {rest}"
        if unresolved:
            blind = f"{len(unresolved)} tensors are no larger than their tolerance: {some(unresolved, 2)}"
            lines = {"closest": lines["closest"], "unresolved": blind} | lines
        if is_half(dtype_named(self.dtype)):
            lines["advice"] = "smaller faults hide in this precision; run the candidate again in float32"
        return lines
