"""What all the rows of `make gpu-check` share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

SCRATCH, IS_TINY = Path(sys.argv[1]), sys.argv[2] == "tiny"
RANK_PROGRAM = [sys.executable, str(Path(__file__).with_name("rank.py"))]


class Row(NamedTuple):
    check: Callable[[], str]  # returns what it measured, or raises `Failed`
    needs: tuple[str, ...] = ()  # besides a GPU: "mpi", "torch", "Ampere", "real GPU"
    is_timed: bool = False  # so it must have the GPU to itself


class Failed(Exception):
    pass


def require(condition: object, detail: str) -> str:
    if not condition:
        raise Failed(detail)
    return detail


def require_cudnn(printed: str) -> None:
    """The run's header must name cuDNN, and no notice may take that back."""
    declined = [line for line in printed.splitlines() if "mpar's own" in line]
    require(not declined, " ".join(declined))
    require("attention by cuDNN" in printed, "the run's header does not name cuDNN")
