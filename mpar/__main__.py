"""`mpar <command>`, the same as `python -m mpar.<command>`."""

import importlib
import sys
from collections.abc import Sequence

from mpar import __version__
from mpar.errors import UsageError, either, nearest
from mpar.terminal import run_command

COMMANDS = {
    "minimal": ("mpar.minimal.__main__", "train a small Llama with the short reference, under mpirun"),
    "train": ("mpar.train", "train a model, alone or under mpirun"),
    "checkpoint": ("mpar.checkpoint.__main__", "inspect, verify, reshard, export or convert a checkpoint"),
    "golden": ("mpar.golden.__main__", "check a PyTorch script, or another stack by golden packs"),
    "plan": ("mpar.plan.__main__", "show what a job would hold and send, without launching it"),
    "trace": ("mpar.trace.__main__", "show a recorded job's messages and timeline"),
    "watch": ("mpar.watch.__main__", "run an unedited mpi4py or PyTorch script, and explain its hang"),
    "learn": ("mpar.learn.__main__", "take the course, or run a lesson on collectives, silent errors or hangs"),
}


def _dispatch(argv: Sequence[str] | None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: mpar COMMAND [--help]\n")
        print("\n".join(f"  {command:12}{text}" for command, (_, text) in COMMANDS.items()))
    elif name == "--version":
        print(f"mpar {__version__}")
    elif name in COMMANDS:
        return int(importlib.import_module(COMMANDS[name][0]).main(rest))
    else:
        raise UsageError(f"the command is {either(COMMANDS)}, not {name}{nearest(name, COMMANDS)}")
    return 0


def main() -> int:
    return run_command(_dispatch)


if __name__ == "__main__":
    sys.exit(main())
