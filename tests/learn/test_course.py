"""The course marks right answers right, and tells each wrong one why it is wrong."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest

from mpar.learn.course.exercises import BY_NAME, EXERCISES, LABS, PROGRAM, find_function, solution
from mpar.learn.course.handout import handout
from tests.learn.answers import RIGHT, WRONG
from tests.support import launch

COSTS = [exercise.name for exercise in EXERCISES if exercise.module == "costs"]


def learn(*words, status=0):
    return launch.python(None, "-m", "mpar.learn", *words, status=status, timeout=900)


def report(folder, *names, status=None):
    return json.loads(learn("grade", folder, *names, "--json", status=status).stdout)


def marks(folder, *names, status=None):
    return report(folder, *names, status=status)["exercises"]


def failures(found):
    return {name: mark["findings"] for name, mark in found.items() if not mark["ok"]}


def hand_in(folder, edits_by_exercise):
    """The reference's answers, with these edits."""
    sources = {module: solution(module) for module in PROGRAM + LABS}
    sources["costs"] = Path(__file__).with_name("costs.py").read_text()
    for name, edits in edits_by_exercise.items():
        for old, new in edits.items():
            assert sources[BY_NAME[name].module].count(old) == 1, (name, old)
            sources[BY_NAME[name].module] = sources[BY_NAME[name].module].replace(old, new)
    folder.mkdir(exist_ok=True)
    for module, source in sources.items():
        (folder / f"{module}.py").write_text(source)
    return folder


def fill_in(folder, answers):
    """As a student does: only the exercises' functions and the imports change."""
    for exercise in EXERCISES:
        path = folder / exercise.file
        if path.exists():
            text, given = path.read_text(), (answers / exercise.file).read_text()
            for name in exercise.functions.split():
                stub, answer = (find_function(ast.parse(source), name) for source in (text, given))
                lines = text.splitlines(keepends=True)
                lines[stub.lineno - 1 : stub.end_lineno] = given.splitlines(True)[answer.lineno - 1 : answer.end_lineno]
                text = "".join(lines)
            path.write_text(text.replace("import numpy as np", "import numpy as np; from mpi4py import MPI", 1))


def numbered(answers, first_tier):
    """Each takes the answer of that number from every exercise that has one."""
    tiers = [first_tier] + [pytest.mark.exhaustive] * (max(map(len, answers.values())) - 1)
    return [pytest.param(number, marks=tier) for number, tier in enumerate(tiers)]


def test_every_exercise_starts_unsolved_and_gives_no_answer_away(tmp_path):
    printed = learn("start", tmp_path).stdout
    assert Path(re.search(r"Read (\S+) first", printed)[1]).read_text().startswith("# Parallel training")
    kinds = {name: [each["kind"] for each in mark["findings"]] for name, mark in marks(tmp_path, status=1).items()}
    assert kinds == {name: ["unsolved"] for name in BY_NAME}
    for exercise in EXERCISES:
        text = (tmp_path / exercise.file).read_text()
        assert f"# EXERCISE {exercise.name} (chapter {exercise.chapter})" in text and "Nothing is sent" not in text
        assert all(line.strip() in text for line in exercise.statement.splitlines())
        for name in exercise.functions.split():
            function = find_function(ast.parse(text), name)
            assert len(function.body) == 1 + bool(ast.get_docstring(function))
    assert "may hold your answers" in learn("start", tmp_path, status=2).stderr


def test_an_answer_is_marked_beside_unsolved_ones_and_as_an_editor_saves_it(tmp_path):
    source = handout("layers").replace('raise NotImplementedError("row-parallel")', "return helper.forward(self, x)", 1)
    backward = "self.weight.grad += dy.T @ self.saved.popleft(); return dy @ self.weight.data"
    source = source.replace('raise NotImplementedError("row-parallel")', backward) + "from . import helper\n"
    (tmp_path / "layers.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    helper = "def forward(self, x):\n    self.saved.append(x); y = x @ self.weight.data.T\n"
    (tmp_path / "helper.py").write_text(helper + "    self.tp.Allreduce(y.copy(), y); return y\n")
    (tmp_path / "model.py").write_text("changed")
    (tmp_path / "comm.py").write_text(solution("comm"), encoding="utf-8-sig", newline="\r\n")
    printed = learn("grade", tmp_path, "row-parallel").stdout
    assert "PASS  row-parallel" in printed and "note: model.py" in printed and "comm.py" not in printed
    assert len(list(tmp_path.iterdir())) == 4


def test_a_hint_names_the_case_that_fails_and_those_that_pass(tmp_path):
    printed = learn("grade", hand_in(tmp_path, {"embedding": WRONG["embedding"][0][0]}), "embedding", status=1).stdout
    assert "numbers, on one rank:" in printed and "It fails with a few tokens, of which some come several" in printed
    assert "It passes with a second micro-batch" in printed and "passes every case" not in printed


@pytest.mark.exhaustive
def test_a_mark_names_the_layout_on_which_a_load_has_failed(tmp_path):
    edits = {"resharding": {"    # 3. Broadcast.": "    assert grid.pp.size < 3"}}
    [finding] = marks(hand_in(tmp_path, edits), "resharding", status=1)["resharding"]["findings"]
    assert "pp 3" in finding["layout"]


def test_a_cost_question_shows_both_numbers_and_cannot_be_learnt_by_heart(tmp_path):
    path, shown = hand_in(tmp_path, {}) / "costs.py", {}
    for _ in range(2):
        path.write_text(f"def all_reduce_bytes(*sizes): return {shown}.get(sizes, 7)\ndef all_reduce_seconds(*_): ...")
        [finding] = marks(tmp_path, "collectives-cost", status=1)["collectives-cost"]["findings"]
        measured, sizes = re.search(r"gives 7, and the reference's run gives (\d+), for (.*)", finding["text"]).groups()
        assert "draw 1" in finding["text"].partition("It fails")[2].splitlines()[0]
        ranks, length = ast.literal_eval(sizes).values()
        assert int(measured) == 2 * (ranks - 1) * length * 4 // ranks
        shown[ranks, length] = int(measured)


@pytest.mark.parametrize("number", numbered(RIGHT, pytest.mark.long))
def test_right_answers_pass_in_a_folder_that_the_last_release_started(tmp_path, number):
    """They pass together too, or else the status would be 1."""
    edits = {name: each[number] for name, each in RIGHT.items() if number < len(each)}
    shutil.unpack_archive(launch.ROOT / "tests/fixtures/course-v1.tar.gz", tmp_path / "old")
    fill_in(tmp_path / "old", hand_in(tmp_path / "answers", edits))
    if number:
        assert not failures(marks(tmp_path / "old", *edits))
        return
    done = learn("grade", tmp_path / "old", status=None)
    assert done.returncode == 0 and "14 of 14 pass" in done.stdout and "older than the cost" in done.stdout, done.stdout


def test_a_new_folder_does_not_pass_by_losing_its_cost_questions(tmp_path):
    learn("start", tmp_path)
    (tmp_path / "costs.py").unlink()
    found = marks(tmp_path, status=1)
    assert found.keys() == BY_NAME.keys() and "cannot be read" in found["zero-cost"]["findings"][0]["text"]


@pytest.mark.long
def test_the_right_formulas_are_what_the_reference_sends_and_holds(tmp_path):
    assert not failures(marks(hand_in(tmp_path, {}), *COSTS))


@pytest.mark.exhaustive
def test_a_new_folder_passes_once_it_is_filled_in_and_then_trains(tmp_path):
    learn("start", tmp_path / "course")
    fill_in(tmp_path / "course", hand_in(tmp_path / "answers", {}))
    found = report(tmp_path / "course", status=0)
    assert (found["passed"], found["notices"]) == (len(EXERCISES), [])
    own, right = (
        launch.python(4, "-m", name, "--steps", 2, cwd=tmp_path).stdout for name in ("course", "mpar.minimal")
    )
    assert own == right


def test_the_zero3_lab_works_with_answers_that_keep_only_what_their_statements_name(tmp_path):
    edits = {name: RIGHT[name][0] for name in ("zero-buffer", "replica-sum", "zero3")}
    edits["gradient-norm"] = {  # it goes by the parameters, and not by counts_in_norm
        "counted = self.own_grad * self.counts_in_norm": "whole = np.zeros_like(self.data); whole[self.owned] = "
        "self.own_grad; counted = np.hstack([whole[at] * (not p.is_extra_copy) for p, at in self.places.items()])"
    }
    hand_in(tmp_path / "course", edits)
    source = """
import numpy as np
from course import __main__ as main, comm, model, zero, zero3
grid, found = comm.Grid(2, 1, "cpu"), []
for make in (lambda stage: zero.ZeroAdamW(grid, stage.parameters), lambda stage: zero3.shard(grid, stage)):
    optimizer = make(stage := model.Stage(grid))
    found.append([main.train_step(grid, stage, optimizer, *main.made_up_batch(step), 0.05) for step in range(3)])
np.testing.assert_allclose(*found, rtol=1e-4)
"""
    launch.script(4, tmp_path, source)


@pytest.mark.exhaustive
def test_answers_that_pass_only_by_themselves_do_not_end_with_status_0(tmp_path):
    edits = {
        "replica-sum": {"self.grad.fill(0)": "self.grad.fill(0); self.spare = None"},
        "zero-buffer": {
            "self.updates = 0": "self.updates = 0; self.spare = 1",
            "own_grad * clip": "own_grad * clip * self.spare",
        },
    }
    found = report(hand_in(tmp_path, edits), *(each.name for each in EXERCISES if each.module in PROGRAM), status=1)
    assert (
        found["passed"] == found["total"] and "together" in found["notices"][0] and "TypeError" in found["notices"][0]
    )


@pytest.mark.parametrize("number", numbered(WRONG, pytest.mark.long))
def test_wrong_answers_fail_for_the_right_reason(tmp_path, number):
    """All at once, so each is also seen to be marked by itself."""
    assert WRONG.keys() == BY_NAME.keys() == {*RIGHT, *COSTS}
    cases = {name: each[number] for name, each in WRONG.items() if number < len(each)}
    found = marks(hand_in(tmp_path, {name: edits for name, (edits, _, _) in cases.items()}), *cases, status=1)
    unexpected = {}
    for name, (_, kind, words) in cases.items():
        findings = found[name]["findings"]
        print(name, *findings, sep="\n")
        if kind not in [each["kind"] for each in findings] or words not in "".join(each["text"] for each in findings):
            unexpected[name] = findings
    assert not unexpected


@pytest.mark.long
def test_an_exception_or_an_endless_loop_fails_only_its_own_exercise(tmp_path):
    edits = {
        "column-parallel": {"return [x @ weight": "print('here'); return [1 // 0 @ weight"},
        "embedding": {"y = one_hot @ self.table.data": "while True: __import__('time').sleep(0.1)"},
        "step": {"def train_step(": "def train_step(("},
        "resharding": {"import math": "from mpar.minimal import reshard"},
        "zero3": {"from copy import copy": "import os; os._exit(0)"},
    }
    found = marks(hand_in(tmp_path, edits), *edits, "ring-all-reduce", status=1)
    assert found.pop("ring-all-reduce")["ok"] and found["column-parallel"]["output"] == "here"
    said = {name: " ".join(mark["findings"][0].values()) for name, mark in found.items()}
    assert "ZeroDivisionError" in said["column-parallel"] and "layers.py:" in said["column-parallel"]
    assert "still running" in said["embedding"] and "layers.py:" in said["embedding"]
    assert "__main__.py cannot be read" in said["step"] and "has the answers" in said["resharding"]
    assert "ended" in said["zero3"]


def test_bad_usage_gets_one_message(tmp_path):
    assert "learn start" in learn("grade", tmp_path, status=2).stderr
    assert "did you mean zero3" in learn("grade", tmp_path, "zero-3", status=2).stderr
