"""Take the suite through other stacks, each in a venv of its own, and print the table of verdicts.

python -m tools.stacks                           all of them
python -m tools.stacks deepspeed --only ZeRO-2   some layouts of one
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mpar.errors import MparError, UsageError
from mpar.golden.suite.writing import write_suite
from mpar.terminal import Parser, run_command
from tools.stacks.referee import HEADER, referee
from tools.stacks.stack import ROOT, Stack, all_names


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m tools.stacks", __doc__)
    parser.add_argument("stacks", nargs="*", metavar="STACK", help=f"default: {' '.join(all_names())}")
    parser.add_argument("--only", default="", metavar="TEXT", help="the layouts whose names contain this")
    parser.add_argument("--venvs", type=Path, default=ROOT / ".venv" / "stacks", metavar="DIR")
    arguments = parser.parse(sys.argv[1:] if argv is None else argv)
    if unknown := set(arguments.stacks) - set(all_names()):
        raise UsageError(f"there is no stack {min(unknown)}; choose from {', '.join(all_names())}")
    stacks = [Stack.read(name) for name in arguments.stacks or all_names()]
    chosen = [(stack, layout) for stack in stacks for layout in stack.layouts if arguments.only in layout.name]
    if not chosen:
        raise UsageError(f"no layout's name contains {arguments.only!r}")

    work = Path(tempfile.mkdtemp(prefix="mpar-stacks-"))
    print(f"The suite, the dumps and the logs are kept in {work}", file=sys.stderr)
    write_suite(work / "suite")
    print(HEADER, flush=True)
    surprises = 0
    for number, (stack, layout) in enumerate(chosen):
        folder = work / f"{number}-{stack.folder.name}"
        try:
            trial = referee(stack, layout, stack.python(arguments.venvs), work / "suite", folder)
        except (subprocess.CalledProcessError, MparError) as error:
            print(f"{stack.name}, {layout.name} did not run; see {folder}: {error}", file=sys.stderr)
            surprises += 1
            continue
        print(trial.row(), flush=True)
        for case in trial.surprises:
            print(f"{folder}, {case}:\n{trial.verdicts[case].text()}", file=sys.stderr)
            surprises += 1
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(run_command(main))
