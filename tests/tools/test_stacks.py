"""tools/stacks, for the stacks that need only the dev extra. `make stacks` runs every layout of all of them."""

import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from mpar.golden.suite.cases import CASES
from tests.support import launch
from tools.stacks.referee import Trial, referee
from tools.stacks.stack import HERE, Finding, Stack, all_names

PAGE = launch.ROOT / "docs/other-stacks.md"
LAYOUTS = [
    ("pytorch", "DualPipeV"),
    ("pytorch", "ZB-V x DDP"),
    ("trainer", "balance loss, DDP, accumulation 4"),
    ("trainer", "FSDP2, accumulation 2, tied"),
    ("trainer", "TRL 1.20.0, packing, balance loss, DDP, accumulation 4"),
    ("trainer", "TRL 1.20.0, FSDP2 with the head as its own unit"),
]


@pytest.mark.long
@pytest.mark.parametrize(("stack", "name"), LAYOUTS)
def test_a_layout_gets_the_verdict_that_its_stack_lists(suite, tmp_path, stack, name):
    stack = Stack.read(stack)
    (layout,) = [layout for layout in stack.layouts if layout.name == name]
    trial = referee(stack, layout, Path(sys.executable), suite, tmp_path / "trial")
    verdict = trial.verdicts[layout.cases[0]]
    assert not trial.surprises and verdict.coverage["exp_avg_sq"][0], verdict.text()

    # The same verdict is a surprise for a layout that expects the opposite.
    opposite = replace(layout, findings=[] if layout.findings else [Finding(fault="one that is not there")])
    assert "unexpected" in Trial(stack, opposite, trial.verdicts).row()


def table_rows(heading: str) -> list[dict[str, str]]:
    """The rows of every table in a section of the page, each by its columns' names."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = []
    for table in re.findall(r"(?:^\|.*\n)+", section, re.M):
        names, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        rows += [dict(zip(names, cells, strict=True)) for cells in body]
    return rows


def test_the_docs_give_each_stacks_layouts_and_the_cases_that_expose_its_faults() -> None:
    rows = table_rows("Verdicts")
    for stack in map(Stack.read, all_names()):
        (row,) = (row for row in rows if row["Stack"] == stack.name and "Layouts" in row)
        cases = {case for layout in stack.layouts for case in layout.cases}
        assert (row["Layouts"], row["Cases"]) == (str(len(stack.layouts)), str(len(cases))) and cases <= set(CASES)

        faults = [(layout, each) for layout in stack.layouts for each in layout.findings if each.fault]
        listed = [row for row in rows if row["Stack"] == stack.name.split()[0] and "Fails" in row]
        shown = {case for row in listed for case in re.findall(r"`(\w+)`", row["Fails"])}
        assert row["With a fault"] == str(len(faults)) and shown == {c for _, each in faults for c in each.cases}


def test_every_fault_has_an_upstream_link_or_says_that_no_report_was_found() -> None:
    addresses = dict(re.findall(r"^\[(.+)\]: (\S+)$", PAGE.read_text(encoding="utf-8"), re.M))
    rows = table_rows("Faults")
    assert rows
    for row in rows:
        threads = re.findall(r"\[#(\d+)\]", row["Upstream"])
        assert threads or "no report found" in row["Upstream"].lower(), row
        for number in threads:
            assert re.fullmatch(rf"https://github\.com/[\w-]+/[\w-]+/(issues|pull)/{number}", addresses[f"#{number}"])


def test_every_fault_has_a_script_without_mpar_and_every_script_has_a_row() -> None:
    scripts = set(HERE.resolve().glob("*/fault_*.py"))
    links = [re.fullmatch(r"\[\w+\]\((.+)\)", row["Script"])[1] for row in table_rows("Faults")]
    assert {(PAGE.parent / link).resolve() for link in links} == scripts
    for script in [*scripts, *HERE.glob("*/script.py")]:
        assert not re.search(r"^\s*(from|import) mpar", script.read_text(), re.M)


def test_an_unknown_stack_or_layout_is_refused():
    for words in (["tensorflow"], ["jax", "--only", "no such layout"]):
        done = launch.finish(launch.start([sys.executable, "-m", "tools.stacks", *words], cwd=launch.ROOT))
        assert done.returncode == 2 and words[-1] in done.stderr
