"""One verdict on a candidate for each case, held to what the adopter expects of each."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mpar.errors import UsageError, nearest, some
from mpar.files.text import read_settings, read_versioned
from mpar.golden.dump import SUITE
from mpar.golden.suite import FORMAT, FORMAT_VERSION
from mpar.golden.suite.cases import Case
from mpar.golden.verdict import Verdict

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
    aims: dict[str, Case]
    expected: dict[str, str]
    cases: dict[str, Verdict] = field(default_factory=dict)

    def outcome(self, name: str) -> tuple[str, str]:
        return OUTCOMES[self.expected[name], self.cases[name].verdict]

    @property
    def verdict(self) -> str:
        counted = {self.outcome(name)[1] for name in self.cases}
        return next(word for word in ("fail", "incomplete", "pass") if word in counted)

    def json(self) -> dict[str, Any]:
        cases = {name: each.json() | {"outcome": self.outcome(name)[0].lower()} for name, each in self.cases.items()}
        return {"ok": self.verdict == "pass", "verdict": self.verdict, "version": self.version, "cases": cases}

    def row(self, name: str) -> str:
        verdict, word = self.cases[name], self.outcome(name)[0]
        return f"{name:18}{word:18}{_in_a_line(verdict)}"

    def summary(self) -> str:
        """A fault that fails every case lies in what they share, and not in what any of them aims at."""
        words = {name: self.outcome(name)[0] for name in self.cases}
        failed = [name for name in words if words[name] == "FAIL"] if "pass" in words.values() else []
        lines = [f"{name} aims at this fault: {self.aims[name].fault}" for name in failed]
        counts = ", ".join(f"{word.lower()} {count}" for word, count in Counter(words.values()).items())
        return "\n".join([*lines, f"{self.verdict.upper()}: version {self.version} of the suite; {counts}"])


def _in_a_line(verdict: Verdict) -> str:
    if verdict.verdict == "incomplete":
        return "; ".join(words for each in verdict.reasons.values() for words in each)
    if verdict.ok:
        kinds = ", ".join(kind for kind, (compared, _) in verdict.coverage.items() if compared)
        return f"{kinds} of steps {some(verdict.steps)} agree in {verdict.dtype}"
    key = verdict.first_difference
    if not key:
        return verdict.text().splitlines()[0].partition(": ")[2]
    words = verdict.explanation if verdict.cause else f"it looks like {verdict.looks_like}"
    copies = "; the ranks' copies of it differ" if key in verdict.drifted else ""
    return f"step {verdict.step}, {key}: {words}{copies}"


def compare_suite(
    folder: Path,
    candidates: Path,
    expect: Path | None,
    judge: Callable[..., Verdict],
    show: Callable[[str], None],
) -> SuiteVerdict:
    """`judge` compares one pack with its candidate, and `show` gets each row of the table as soon as it is known."""
    version, aims = _read_suite(folder)
    expected = dict.fromkeys(aims, "pass") | (_read_expected(expect, aims) if expect else {})
    if not candidates.is_dir():
        raise UsageError(f"{candidates} is not a folder; a suite needs one, with a candidate under each case's name")
    result = SuiteVerdict(version, aims, expected)
    for name, case in aims.items():
        verdict, candidate = Verdict("float32", step=0), candidates / name
        if expected[name] == "skip":
            verdict.doubt("candidate", "not compared")
        elif not candidate.exists() or (candidate.is_dir() and not any(candidate.iterdir())):
            verdict.doubt("candidate", f"there is no candidate in {candidate}")
        else:
            verdict = judge(folder / name, candidate, needs=case.needs)
        result.cases[name] = verdict
        show(result.row(name))
    return result


def _read_suite(folder: Path) -> tuple[int, dict[str, Case]]:
    """Its own version and cases, which may be an earlier release's."""
    index = read_versioned(folder / SUITE, FORMAT, FORMAT_VERSION)
    try:
        return index["version"], {name: Case(**fields) for name, fields in index["cases"].items()}
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / SUITE} is damaged; write the suite again") from None


def _read_expected(path: Path, names: Collection[str]) -> dict[str, str]:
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
