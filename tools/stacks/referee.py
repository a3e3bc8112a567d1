"""One layout's trial: take its cases through the stack, and hold each verdict to what the layout expects."""

import json
from dataclasses import dataclass
from pathlib import Path

from mpar.golden.compare import compare
from mpar.golden.dump import SUITE
from mpar.golden.recording.compare import compare_recording
from mpar.golden.recording.reader import Recording
from mpar.golden.verdict import Verdict
from mpar.models.loading import find_model
from tools.stacks.stack import Layout, Stack

HEADER = "| Stack | Layout | Ranks | Cases that pass | The others |\n|---|---|---|---|---|"


@dataclass
class Trial:
    stack: Stack
    layout: Layout
    verdicts: dict[str, Verdict]  # by case

    def is_expected(self, case: str) -> bool:
        verdict, finding = self.verdicts[case], self.layout.finding_in(case)
        if not finding:
            return verdict.ok and not verdict.conventions
        if finding.convention and self.layout.is_recorded:  # a recording's convention passes
            return verdict.ok and bool(verdict.conventions)
        cause = finding.cause if names_cause(self.layout, case) else None
        return verdict.verdict == "fail" and verdict.cause == cause

    @property
    def surprises(self) -> list[str]:
        return [case for case in self.verdicts if not self.is_expected(case)]

    def row(self) -> str:
        others = [f"**unexpected {self.verdicts[case].verdict}** in {case}" for case in self.surprises]
        for finding in self.layout.findings:
            words = f"**fault:** {finding.fault}" if finding.fault else f"convention: {finding.convention}"
            others.append(f"{', '.join(finding.cases) or 'all'}: {words}")
        passed = f"{sum(verdict.ok for verdict in self.verdicts.values())} of {len(self.verdicts)}"
        return f"| {self.stack.name} | {self.layout.name} | {self.layout.ranks} | {passed} | {'; '.join(others)} |"


def names_cause(layout: Layout, case: str) -> bool:
    """The search for a cause takes a while, so it is made in one case for each finding."""
    finding = layout.finding_in(case)
    return finding is not None and finding.cause is not None and case == (finding.cases or layout.cases)[0]


def referee(stack: Stack, layout: Layout, python: Path, suite: Path, folder: Path) -> Trial:
    folder.mkdir(parents=True)
    if layout.is_recorded:
        (case,), recording = layout.cases, folder / "recording"
        stack.run(
            python, layout, ["-m", "mpar.golden", "record", recording, stack.folder / "script.py", suite / case], folder
        )
        model = None if Recording(recording).config else find_model(str(suite / case / "init"), weights=False).model
        return Trial(stack, layout, {case: compare_recording(recording, model=model)})

    (folder / SUITE).write_text(json.dumps({"cases": layout.cases}))  # all that a driver reads of it
    for case in layout.cases:
        (folder / case).symlink_to(suite / case)
    stack.run(python, layout, [stack.folder / layout.program, folder, folder / "dumps"], folder)

    def judge(case: str) -> Verdict:
        paths, searches = (suite / case, folder / "dumps" / case), names_cause(layout, case)
        return compare(*paths, dtype=layout.dtype, strict=True, before_the_search=lambda _: searches)

    return Trial(stack, layout, {case: judge(case) for case in layout.cases})
