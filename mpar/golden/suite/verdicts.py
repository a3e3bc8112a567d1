"""One verdict on a candidate for each case, held to what the adopter expects of each."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpar.errors import UsageError, nearest, some
from mpar.files.pack import Pack
from mpar.files.text import read_settings, read_versioned
from mpar.golden.dump import SUITE
from mpar.golden.keys import kind_of
from mpar.golden.suite import FORMAT, FORMAT_VERSION
from mpar.golden.verdict import Verdict
from mpar.terminal import aligned

# By what is expected of a case and its verdict: the table's word, and what it counts as in the whole.
OUTCOMES = {
    ("pass", "pass"): ("pass", "pass"),
    ("pass", "fail"): ("FAIL", "fail"),
    ("pass", "incomplete"): ("INCOMPLETE", "incomplete"),
    ("fail", "pass"): ("UNEXPECTED PASS", "fail"),
    ("fail", "fail"): ("expected failure", "pass"),
    ("fail", "incomplete"): ("INCOMPLETE", "incomplete"),
    ("skip", "incomplete"): ("skipped", "pass"),
}


@dataclass
class SuiteVerdict:
    """`expected` has "pass", "fail" or "skip" for each case."""

    version: int
    cases: dict[str, Verdict]
    expected: dict[str, str]

    def outcome(self, name: str) -> tuple[str, str]:
        return OUTCOMES[self.expected[name], self.cases[name].verdict]

    @property
    def verdict(self) -> str:
        counted = {self.outcome(name)[1] for name in self.cases}
        return next(word for word in ("fail", "incomplete", "pass") if word in counted)

    def json(self) -> dict[str, Any]:
        cases = {name: each.json() | {"outcome": self.outcome(name)[0].lower()} for name, each in self.cases.items()}
        return {"ok": self.verdict == "pass", "verdict": self.verdict, "version": self.version, "cases": cases}

    def text(self) -> str:
        rows = [(name, self.outcome(name)[0], _in_a_line(each)) for name, each in self.cases.items()]
        counts = ", ".join(f"{word.lower()} {n}" for word, n in Counter(word for _, word, _ in rows).items())
        return "\n".join([*aligned(rows), f"{self.verdict.upper()}: version {self.version} of the suite; {counts}"])


def _in_a_line(verdict: Verdict) -> str:
    if verdict.verdict == "incomplete":
        return "; ".join(words for each in verdict.reasons.values() for words in each)
    if verdict.first_difference:
        words = verdict.explanation if verdict.cause else f"it looks like {verdict.looks_like}"
        return f"step {verdict.step}, {verdict.first_difference}: {words}"
    headline = verdict.text().splitlines()[0].partition(": ")[2]
    return f"{headline}: {', '.join(kind for kind, (n, _) in verdict.coverage.items() if n)}"


def compare_suite(
    folder: Path, candidates: Path, judge: Callable[[Path, Path], Verdict], expected: Mapping[str, str] = {}
) -> SuiteVerdict:
    """`judge` compares one pack with its candidate."""
    version, needs = read_suite(folder)
    if not candidates.is_dir():
        raise UsageError(f"{candidates} is not a folder; a suite needs one, with a candidate under each case's name")
    result = SuiteVerdict(version, {}, dict.fromkeys(needs, "pass") | dict(expected))
    for name in needs:
        verdict, candidate = Verdict("float32", step=0), candidates / name
        if result.expected[name] == "skip":
            verdict.doubt("candidate", "not compared")
        elif not candidate.exists() or (candidate.is_dir() and not any(candidate.iterdir())):
            verdict.doubt("candidate", f"there is no candidate in {candidate}")
        else:
            verdict = judge(folder / name, candidate)
            _doubt_what_is_missing(verdict, needs[name], Pack(folder / name))
        result.cases[name] = verdict
    return result


def _doubt_what_is_missing(verdict: Verdict, needs: Collection[str], pack: Pack) -> None:
    """A lone pack passes on whatever a candidate has. A case does so only if its fault could not have hidden."""
    if verdict.first_difference:
        return
    for kind in needs:
        if lacking := [key for key in verdict.absent if kind_of(key) == kind]:
            verdict.doubt("gradients" if kind == "grad" else "update", f"it lacks {some(lacking, 1)}")
    if missing := set(map(int, pack.manifest["steps"])) - set(verdict.steps):
        verdict.doubt("steps", f"it lacks step {some(sorted(missing))}")


def read_suite(folder: Path) -> tuple[int, dict[str, list[str]]]:
    """Its version, and the kinds of tensor that each case needs."""
    index = read_versioned(folder / SUITE, FORMAT, FORMAT_VERSION)
    try:
        return index["version"], {name: list(case["needs"]) for name, case in index["cases"].items()}
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / SUITE} is damaged; write the suite again") from None


def read_expected(path: Path, names: Collection[str]) -> dict[str, str]:
    """Each line is `skip NAME` or `fail NAME`, and `#` starts a comment."""
    expected: dict[str, str] = {}
    for number, line in enumerate(read_settings(path).splitlines(), start=1):
        match line.partition("#")[0].split():
            case []:
                continue
            case ["skip" | "fail" as word, name]:
                if name not in names:
                    raise UsageError(f"{path}, line {number}: the suite has no case {name}{nearest(name, names)}")
                if expected.setdefault(name, word) != word:
                    raise UsageError(f"{path}, line {number}: {name} is listed both to skip and to fail")
            case _:
                raise UsageError(f"{path}, line {number}: write `skip NAME` or `fail NAME`, and any reason after a #")
    if all(expected.get(name) == "skip" for name in names):
        raise UsageError(f"{path} skips every case, so nothing would be checked")
    return expected
