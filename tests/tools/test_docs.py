"""The docs' `sh` and `python` blocks run, and what they say will happen does."""

import ast
import json
import re

import pytest

from mpar.job.options import WORDS
from mpar.learn.catalogue import lessons
from mpar.plan.__main__ import main as plan
from mpar.terminal import run_command, size_text
from mpar.trace.__main__ import main as trace
from tests.support import launch
from tests.support.manual import PAGES, blocks, run_commands


def run_page(name, folder):
    return run_commands("".join(blocks(name, "sh")), folder)


@pytest.mark.parametrize(
    "name", [n for n in PAGES if blocks(n, "sh") and n not in ("README.md", "exact.md", "tour.md")]
)
@pytest.mark.long
def test_a_pages_commands_run(tmp_path, name):
    assert run_page(name, tmp_path)


@pytest.mark.parametrize("name", ["README.md", pytest.param("exact.md", marks=pytest.mark.long)])
def test_two_layouts_print_the_digest_that_the_readme_shows(tmp_path, name):
    first, second = re.findall(r"^digest +(\w+)", run_page(name, tmp_path), re.M)
    assert first == second and first in PAGES["README.md"]


def printed_json(capsys, main, *words):
    assert run_command(main, [*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.long
def test_the_tour_has_the_right_costs_and_one_loss(tmp_path, capsys):
    run_page("tour.md", tmp_path)
    text = PAGES["tour.md"]
    commands = re.findall(r"^(?:mpirun -n (\d) )?python -m mpar.train (.*) --trace (\w+)$", text, re.M)
    costs = re.findall(r"^\| `(\w+)` \| ([\d,]+) \| (.*?) \| (.*?) \|", text, re.M)
    losses = []
    for (ranks, flags, name), cost, run in zip(commands, costs, sorted((tmp_path / "runs").iterdir()), strict=True):
        planned = printed_json(capsys, plan, "--ranks", ranks or 1, *flags.split())
        sent, memory = planned["wire_bytes_per_step"][0], planned["memory"][0]
        assert cost == (name, f"{sent:,}", size_text(memory["persistent"]), size_text(memory["activations"]))
        if name != "ep":
            assert sent == printed_json(capsys, trace, tmp_path / name)["wire_bytes_per_step"][0], name
        if name not in ("ep", "bf16"):
            losses.append(launch.summary(run)["loss"])
    assert losses == pytest.approx([losses[0]] * 12, abs=1e-4)
    named = {name for line in text.splitlines() if "lesson" in line for name in re.findall(r"`([a-z]+-[\w-]+)`", line)}
    assert len(named) > 6 and named <= lessons().keys()


@pytest.mark.parametrize(("name", "number"), [(n, i) for n in PAGES for i in range(len(blocks(n, "python")))])
@pytest.mark.long
def test_an_example_runs(tmp_path, name, number):
    source = blocks(name, "python")[number]
    launch.script(4, tmp_path, source)
    # Its claims must be reached and be able to fail: with the last one negated, it does.
    tree = ast.parse(source)
    claim = max((node for node in ast.walk(tree) if isinstance(node, ast.Assert)), key=lambda node: node.lineno)
    claim.test = ast.UnaryOp(ast.Not(), claim.test)
    (tmp_path / "negated").mkdir()
    assert "AssertionError" in launch.script(4, tmp_path / "negated", ast.unparse(tree), status=1).stderr


def test_a_loop_of_ones_own_runs_on_one_rank_too():
    assert "step 60" in launch.python(None, launch.ROOT / "examples/own_loop.py").stdout


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)
    return {
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in re.findall(r"^#+ (.*)", prose, re.M)
    }


def test_links_lead_somewhere_and_every_option_word_is_in_the_table():
    for name, text in PAGES.items():
        page = launch.ROOT / name if name == "README.md" else launch.ROOT / "docs" / name
        for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, path, anchor)
    assert all(f"`{word}`" in PAGES["training.md"] for words in WORDS.values() for word in words)
