"""The outcome of a comparison, with an account of what it covered and of how small an error it could have seen."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mpar.arrays import dtype_named, is_half
from mpar.errors import some
from mpar.golden.keys import kind_of

STATUS = {"pass": 0, "fail": 1, "incomplete": 3}


def ratio(part: float, whole: float) -> float:
    """Nothing out of nothing is 0, and anything more out of nothing is infinite."""
    if whole:
        return part / whole
    return math.inf if part else 0.0


@dataclass
class Verdict:
    """On the first step that fails, or else on the last."""

    dtype: str
    step: int
    absent: list[str] = field(default_factory=list)  # the pack's keys that the candidate lacks
    unknown: list[str] = field(default_factory=list)  # the candidate's keys that the pack lacks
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
    checked: list[str] = field(default_factory=list)  # the links that were judged whole, in every step
    reference: str = ""  # what the forward pass and the gradients were judged by
    # By the name of a link that was not checked, or of a habit that is usually a bug: the words for it.
    reasons: dict[str, list[str]] = field(default_factory=dict)
    allowed: Sequence[str] = ()  # the names that the user has waived

    def doubt(self, name: str, words: str) -> None:
        if words not in self.reasons.setdefault(name, []):
            self.reasons[name].append(words)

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
        own, every = Counter(map(kind_of, self.tensors)), Counter(map(kind_of, [*self.tensors, *self.absent]))
        return {kind: (own[kind], every[kind]) for kind in every}

    @property
    def gaps(self) -> list[str]:
        """The absent keys of the kinds that the candidate has."""
        kinds = set(map(kind_of, self.tensors))
        return [key for key in self.absent if kind_of(key) in kinds]

    @property
    def doubts(self) -> list[str]:
        return [name for name in self.reasons if name not in self.allowed]

    @property
    def verdict(self) -> str:
        """A key of STATUS."""
        is_covered = (self.tensors or self.reasons) and not self.strays and not (self.strict and self.gaps)
        if not is_covered or self.first_difference or self.drifted:
            return "fail"
        return "incomplete" if self.doubts else "pass"

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    @property
    def unresolved(self) -> list[str]:
        """The tensors whose tolerance is as large as they are, so that even zeros in their place would pass."""
        return [key for key, found in self.tensors.items() if found["relative_tolerance"] >= 1]

    @property
    def resolution(self) -> tuple[float, float] | None:
        """The smallest relative error that would have shown: in the median gradient, and in every one that is not 0.

        With no gradients, it is of all the tensors.
        """
        limits = self._limits(below=math.inf)
        return (statistics.median(limits), max(limits)) if limits else None

    def _limits(self, below: float) -> list[float]:
        keys = [key for key in self.tensors if kind_of(key) == "grad"] or self.tensors
        limits = (self.tensors[key]["relative_tolerance"] for key in keys)
        return [limit for limit in limits if 0 < limit < below]

    def json(self) -> dict[str, Any]:
        tensors = {
            key: {k: v if math.isfinite(v) else None for k, v in found.items()} for key, found in self.tensors.items()
        }
        names = ("ok", "verdict", "doubts", "differing", "coverage", "resolution", "unresolved")
        unchecked = [words for each in self.reasons.values() for words in each]
        more = {"compared": len(tensors), "unchecked": unchecked, "tensors": tensors}
        return {name: getattr(self, name) for name in names} | asdict(self) | more

    def text(self) -> str:
        headline, details = self._headline()
        if self.replicas:
            keys = self.drifted or list(self.replicas)
            ranks, size = self.replicas[keys[0]]["ranks"], "by more than" if self.drifted else "within"
            details["replicas"] = (
                f"{len(keys)} differ, {size} rounding; first {keys[0]}, on ranks {ranks[0]} and {ranks[1]}"
            )
        if len(self.steps) > 1:
            details["earlier"] = f"step(s) {some(self.steps[:-1], 8)} {'agree' if self.reasons else 'passed'}"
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
        rows = [("against", self.reference)] * bool(self.reference) + list(details.items())
        rows += [("convention", words) for words in self.conventions]
        rows += [("blind to", words) for words in self.blind_spots if self.verdict != "fail"]
        for name, reasons in self.reasons.items():
            rows += [("waived" if name in self.allowed else "doubt", f"{name}: {words}") for words in reasons]
        if self.verdict == "incomplete":
            rows.append(("to do", f"mend each doubt, or waive it if it is meant: --allow {' '.join(self.doubts)}"))
        labels = [label for label, _ in rows]  # each stands once, before the first of its rows
        lines = [f"  {label * (label not in labels[:n]):12}{words}" for n, (label, words) in enumerate(rows)]
        return "\n".join([f"{self.verdict.upper()}: {headline}", *lines])

    def _headline(self) -> tuple[str, dict[str, str]]:
        count = f"{len(self.tensors)} tensors of step {self.step}"
        if self.first_difference:
            headline = f"{self.first_difference} is the first difference that {self.dtype} rounding cannot explain"
            return headline, self._difference(self.first_difference) | {
                "in all": f"{len(self.differing)} of {count} differ"
            }
        if self.drifted:
            details = {"cause": str(self.explanation)} if self.cause else {}
            return f"replicas differ, though the first copies of {count} agree", details
        if not self.tensors:
            return "nothing was compared" + ", as the candidate has none of the pack's keys" * (not self.reasons), {}
        if self.strays:
            because = f"the pack has no {some(self.strays, 2)}; use its names, or leave these out"
            headline = f"{len(self.strays)} of the candidate's tensors were not compared, though {count} agree"
            return headline, {"because": because}
        if self.strict and self.gaps:
            headline = f"--strict, and the candidate lacks {len(self.gaps)} keys, though {count} agree"
            return headline, {"it lacks": some(self.gaps, 4)}
        headline = f"{count} agree to within {self.dtype} rounding"
        if self.checked:
            headline = f"checked {', '.join(self.checked)}; {headline}"
        if self.doubts:
            headline += f", but there is doubt of {', '.join(self.doubts)}"
        return headline, self._margins()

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
            what = "gradients" if "grad" in self.coverage else "tensors"
            typical = f"a relative error of {self.resolution[0]:.1e} shows in most {what}"
            lines["resolution"] = f"{typical}, {max(limits):.1e} in {'the others' if unresolved else 'all'}"
        if unresolved:
            blind = f"{len(unresolved)} tensors are no larger than their tolerance: {some(unresolved, 2)}"
            lines = {"closest": lines["closest"], "unresolved": blind} | lines
        if is_half(dtype_named(self.dtype)):
            lines["advice"] = "smaller faults hide in this precision; run the candidate again in float32"
        return lines
