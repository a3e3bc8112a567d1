"""Running a user's script in this process, as `python SCRIPT` or `python -m MODULE` would."""

import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from mpar.errors import UsageError


def check_script(words: Sequence[str]) -> None:
    if not words or list(words) == ["-m"]:
        raise UsageError("name the script to run, or -m and its module")
    if words[0] == "-m" and not find_spec(words[1].partition(".")[0]):
        raise UsageError(f"there is no module {words[1]}")
    if words[0] != "-m" and not Path(words[0]).exists():
        raise UsageError(f"the script {words[0]} does not exist")


def run_script(words: Sequence[str]) -> None:
    """`words` are the script, or -m and a module; and then its arguments."""
    if words[0] == "-m":
        sys.argv[:] = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = words
        sys.path[0] = str(Path(words[0]).resolve().parent)
        runpy.run_path(words[0], run_name="__main__")
