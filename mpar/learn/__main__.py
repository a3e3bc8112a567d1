"""List the lessons, or run one. It launches its own ranks."""

import ast
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mpar.errors import UsageError, nearest
from mpar.launch.spawn import find_mpirun, run_on_ranks
from mpar.terminal.cli import Parser, run_command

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


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("mpar learn", __doc__)
    parser.add_argument("name", nargs="?", metavar="NAME")
    parser.add_argument("--ranks", type=int, metavar="N", help="default: the lesson's own")
    arguments, known = parser.parse(argv), lessons()
    if not arguments.name:
        for topic, title in TOPICS.items():
            print(title)
            for name, lesson in known.items():
                if lesson.path.parent.name == topic:
                    print(f"  {name:24}{lesson.text.splitlines()[0]}")
        print("\nRun one with `mpar learn NAME`.")
        return 0
    name = arguments.name.replace("_", "-")
    if name not in known:
        raise UsageError(f"there is no lesson {name}{nearest(name, known)}")
    lesson = known[name]
    ranks, topic = lesson.ranks if arguments.ranks is None else arguments.ranks, lesson.path.parent.name
    if ranks < (least := 1 if topic == "collectives" else lesson.ranks):
        raise UsageError(f"{name} needs at least {least} rank(s)")
    find_mpirun()
    print(lesson.text + "\n", flush=True)
    done = run_on_ranks(ranks, [str(lesson.path)])
    hung_as_planned = topic == "hangs" and "mpar: hang:" in done.stderr
    print(done.stderr, end="", file=sys.stdout if hung_as_planned else sys.stderr, flush=True)
    print(f"\nTo experiment, copy {lesson.path} and run `mpirun -n {ranks} python {lesson.path.name}`.")
    return 0 if hung_as_planned else done.returncode


if __name__ == "__main__":
    sys.exit(run_command(main))
