"""`mpar learn start DIR`: the files of mpar.minimal and the labs, with the answers cut out."""

import ast
import textwrap
from pathlib import Path

from mpar.errors import UsageError
from mpar.files.durable import write_text
from mpar.learn.course.exercises import EXERCISES, Exercise, find_function, modules, solution

WIDTH = 116


def start(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise UsageError(f"{folder} is not empty, and may hold your answers; name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    for module in modules():
        write_text(folder / f"{module}.py", handout(module), sync=False)
    print(f"{folder} has {len(EXERCISES)} exercises. Each is marked by itself, so take them in any order.\n")
    for exercise in EXERCISES:
        print(f"  {exercise.name:18}{exercise.file}")
    print(f"\nRead {folder / '__init__.py'} first. Search the files for EXERCISE, and then:")
    print(f"  mpar learn grade {folder} {EXERCISES[0].name}")


def handout(module: str) -> str:
    source = solution(module)
    tree, lines = ast.parse(source), source.splitlines()
    cuts = []
    for exercise in EXERCISES:
        if exercise.module == module:
            cuts += [(_function(tree, name), exercise, name) for name in exercise.functions]
    for function, exercise, name in sorted(cuts, key=lambda cut: -cut[0].lineno):  # from the end, so that lines stay
        indent = " " * function.body[0].col_offset
        stub = _task_lines(exercise) if name == exercise.functions[0] else [f"# EXERCISE {exercise.name}, continued."]
        stub.append(f'raise NotImplementedError("{exercise.name}")')
        lines[_end_of_heading(function, lines) : function.end_lineno] = [indent + line for line in stub]
    return "\n".join(lines) + "\n"


def _function(tree: ast.Module, name: str) -> ast.FunctionDef:
    function = find_function(tree, name)
    assert function, f"the solutions have no {name}"
    return function


def _end_of_heading(function: ast.FunctionDef, lines: list[str]) -> int:
    """The lines up to here are its signature and its docstring. A comment after those is part of the answer."""
    first = function.body[0]
    if ast.get_docstring(function):
        return first.end_lineno or first.lineno
    end = first.lineno - 1
    while lines[end - 1].lstrip().startswith("#"):
        end -= 1
    return end


def _task_lines(exercise: Exercise) -> list[str]:
    lines = [f"# EXERCISE {exercise.name}: {', '.join(name.rpartition('.')[2] for name in exercise.functions)}"]
    for label, text in (("Task", exercise.task), ("Shapes", exercise.shapes), ("May send", exercise.may_send)):
        lines += textwrap.wrap(text, WIDTH - 8, initial_indent=f"# {label:10}", subsequent_indent=f"# {'':10}")
    return lines
