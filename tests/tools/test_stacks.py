"""tools/stacks, for the stacks that need only the dev extra. `make stacks` runs every layout of all of them."""

import re
import sys
from pathlib import Path

import pytest

from tests.support import launch
from tools.stacks.referee import Trial, referee
from tools.stacks.stack import HERE, Stack, all_names

LAYOUTS = [
    ("pytorch", "FSDP2"),
    ("trainer", "Mixtral's balance loss, DDP, accumulation 4"),
    ("pytorch", "tp 2"),
    ("pytorch", "ZB-V"),
    ("pytorch", "ZB-V x DDP"),
    ("trainer", "DDP, accumulation 2, tied"),
]


@pytest.mark.long
@pytest.mark.parametrize(("stack", "name"), LAYOUTS)
def test_a_layout_gets_the_verdict_that_its_stack_lists(tmp_path, stack, name):
    stack = Stack.read(stack)
    (layout,) = [layout for layout in stack.layouts if layout.name == name]
    trial = referee(stack, layout, Path(sys.executable), tmp_path / "trial")
    assert trial.as_expected and trial.verdict.coverage["exp_avg_sq"][0], trial.verdict.text()

    # The same verdict is a surprise for a layout that expects the opposite.
    opposite = next(other for other in stack.layouts if bool(other.fault) != bool(layout.fault))
    assert "unexpected" in Trial(stack, opposite, trial.verdict).row()


def test_the_docs_have_a_row_for_each_layout_and_a_link_to_each_faults_script():
    page = (launch.ROOT / "docs/other-stacks.md").read_text(encoding="utf-8")
    stacks = [Stack.read(name) for name in all_names()]
    rows = re.findall(r"^\| (.*?) \| (.*?) \| \d \| \d+ \|", page, re.M)
    assert rows == [(stack.name, layout.name) for stack in stacks for layout in stack.layouts]
    assert "unexpected" not in page
    for script in HERE.glob("*/fault_*.py"):
        assert f"](../{script.relative_to(launch.ROOT)})" in page
        assert not re.search(r"^\s*(from|import) mpar", script.read_text(), re.M)


def test_an_unknown_stack_or_layout_is_refused():
    for words in (["tensorflow"], ["jax", "--only", "no such layout"]):
        done = launch.finish(launch.start([sys.executable, "-m", "tools.stacks", *words], cwd=launch.ROOT))
        assert done.returncode == 2 and words[-1] in done.stderr
