"""One layout's trial: write a pack, take it through the stack, and hold the verdict to what the layout expects."""

import shlex
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

from mpar.golden.compare import compare
from mpar.golden.verdict import Verdict
from tools.stacks.stack import HERE, Layout, Stack

PACK_FLAGS = "--thorough --data synthetic --seq_len 16"
HEADER = "| Stack | Layout | Ranks | Tensors | Verdict | Closest |\n|---|---|---|---|---|---|"


@dataclass
class Trial:
    stack: Stack
    layout: Layout
    verdict: Verdict

    @property
    def as_expected(self) -> bool:
        if self.layout.fault or self.layout.convention:
            return not self.verdict.ok and self.verdict.cause == self.layout.cause
        return self.verdict.ok

    def row(self) -> str:
        layout, verdict = self.layout, self.verdict
        closest = ""
        if not self.as_expected:
            words = "**unexpected pass**" if verdict.ok else "**unexpected failure**"
        elif verdict.ok:
            words = "pass"
            closest = f"{max(found['share'] for found in verdict.tensors.values()):.0%}"
        else:
            words = f"**fault:** {layout.fault}" if layout.fault else f"convention: {layout.convention}"
            if verdict.cause:
                words += f" (`{verdict.cause}`)"
        cells = [self.stack.name, layout.name, layout.ranks, len(verdict.tensors), words, closest]
        return f"| {' | '.join(map(str, cells))} |"


def referee(stack: Stack, layout: Layout, python: Path, folder: Path, round_number: int = 0) -> Trial:
    """Every layout and every round has a seed of its own, for the weights and the data."""
    folder = folder.absolute()
    folder.mkdir(parents=True)
    pack, dump = folder / "pack", folder / "dump"
    seed = zlib.crc32(f"{stack.folder.name} {layout.name} {round_number}".encode()) % 10_000
    write = [sys.executable, "-m", "mpar.golden", "write", pack, "--model", HERE / "models" / f"{layout.model}.json"]
    write += shlex.split(f"{PACK_FLAGS} --seed {seed} --tolerances {layout.dtype} {layout.pack}")
    subprocess.run(write, cwd=HERE, stdout=subprocess.DEVNULL, check=True)
    stack.run(python, layout, pack, dump)
    return Trial(stack, layout, compare(pack, dump, dtype=layout.dtype, strict=True))
