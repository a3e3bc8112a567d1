"""The course marks right answers right, and tells each wrong one why it is wrong."""

import ast
import json

import pytest

from mpar.learn.course.exercises import BY_NAME, EXERCISES, find_function, modules, solution
from mpar.learn.course.handout import handout
from tests.learn.answers import RIGHT, WRONG
from tests.support import launch


def learn(*words, status=0):
    return launch.python(None, "-m", "mpar.learn", *words, status=status, timeout=600)


def marks(folder, *names, status):
    return json.loads(learn("grade", folder, *names, "--json", status=status).stdout)["exercises"]


def hand_in(folder, edits_by_exercise):
    """The reference's answers, with these edits."""
    sources = {module: solution(module) for module in modules()}
    for name, edits in edits_by_exercise.items():
        for old, new in edits.items():
            assert sources[BY_NAME[name].module].count(old) == 1, (name, old)
            sources[BY_NAME[name].module] = sources[BY_NAME[name].module].replace(old, new)
    for module, source in sources.items():
        (folder / f"{module}.py").write_text(source)
    return folder


def test_every_exercise_starts_unsolved_and_states_its_task(tmp_path):
    learn("start", tmp_path)
    found = marks(tmp_path, status=1)
    assert {name: [each["kind"] for each in mark["findings"]] for name, mark in found.items()} == {
        name: ["unsolved"] for name in BY_NAME
    }
    for exercise in EXERCISES:
        text = (tmp_path / exercise.file).read_text()
        task = text.partition(f"# EXERCISE {exercise.name}:")[2].partition("raise")[0]
        assert all(f"# {label}" in task for label in ("Task", "Shapes", "May send"))
        for name in exercise.functions:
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
    printed = learn("grade", tmp_path, "row-parallel").stdout
    assert "PASS  row-parallel" in printed and "model.py has been changed" in printed
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.long
@pytest.mark.parametrize("edits", [{}, RIGHT], ids=["the reference", "other right answers"])
def test_right_answers_pass(tmp_path, edits):
    assert RIGHT.keys() == WRONG.keys() == BY_NAME.keys()
    found = marks(hand_in(tmp_path, edits), status=None)
    assert not {name: mark["findings"] for name, mark in found.items() if not mark["ok"]} and len(found) == len(BY_NAME)


@pytest.mark.long
@pytest.mark.parametrize("number", range(3))
def test_wrong_answers_fail_for_the_right_reason(tmp_path, number):
    """All at once, so each is also seen to be marked by itself."""
    cases = {name: each[number] for name, each in WRONG.items() if number < len(each)}
    found = marks(hand_in(tmp_path, {name: edits for name, (edits, _, _) in cases.items()}), *cases, status=1)
    unexpected = {}
    for name, (_, kind, words) in cases.items():
        findings = found[name]["findings"]
        print(name, *findings, sep="\n")
        if not any(each["kind"] == kind and words in each["text"] for each in findings):
            unexpected[name] = findings
    assert not unexpected


@pytest.mark.long
def test_an_exception_or_an_endless_loop_fails_only_its_own_exercise(tmp_path):
    edits = {
        "column-parallel": {"return [x @ weight": "print('here'); return [1 // 0 @ weight"},
        "embedding": {"y = one_hot @ self.table.data": "while True: pass"},
        "step": {"def train_step(": "def train_step(("},
        "resharding": {"import math": "from mpar.minimal import reshard"},
        "zero3": {"import math": "import os; os._exit(0)"},
    }
    found = marks(hand_in(tmp_path, edits), *edits, "row-parallel", status=1)
    assert found.pop("row-parallel")["ok"] and found["column-parallel"]["output"] == "here"
    said = {name: " ".join(mark["findings"][0].values()) for name, mark in found.items()}
    assert "ZeroDivisionError" in said["column-parallel"] and "layers.py:" in said["column-parallel"]
    assert "still running" in said["embedding"] and "layers.py:" in said["embedding"]
    assert "__main__.py cannot be read" in said["step"] and "has the answers" in said["resharding"]
    assert "ended" in said["zero3"]


def test_bad_usage_gets_one_message(tmp_path):
    assert "learn start" in learn("grade", tmp_path, status=2).stderr
    assert "did you mean zero3" in learn("grade", tmp_path, "zero-3", status=2).stderr
