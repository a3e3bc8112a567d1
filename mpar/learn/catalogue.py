"""The lessons. Each is a script, which is read here without being run."""

import ast
from pathlib import Path
from typing import NamedTuple

TOPICS = {"collectives": "Collectives from send and receive", "bugs": "Silent errors", "hangs": "Hangs"}


class Lesson(NamedTuple):
    path: Path
    text: str
    ranks: int


def lessons() -> dict[str, Lesson]:
    found = {}
    for path in (path for topic in TOPICS for path in sorted((Path(__file__).parent / topic).glob("[!_]*.py"))):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        ranks = next(
            int(ast.unparse(n.value))
            for n in tree.body
            if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "RANKS"
        )
        found[path.stem.replace("_", "-")] = Lesson(path, ast.get_docstring(tree) or "", ranks)
    return found


def settings_of(path: Path) -> dict[str, str]:
    """The keywords of a silent error's call of `hunt`, as they are written."""
    nodes = ast.walk(ast.parse(path.read_bytes()))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "hunt"]
    return {str(keyword.arg): ast.unparse(keyword.value) for call in calls for keyword in call.keywords}


def original_of(path: Path) -> Lesson | None:
    """The lesson that a script is a copy of, going by its name or its first line."""
    headline = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
    for lesson in lessons().values():
        if lesson.path.name == path.name or lesson.text.partition("\n")[0] == headline:
            return lesson
    return None
