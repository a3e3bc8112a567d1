"""The benchmark's other kinds of model, each beside PyTorch eager on 1 and 2 ranks."""

import sys
from dataclasses import replace
from functools import partial

from tools.bench.runs import Workload, alternate, row, run_mpar, run_torch, table

STEPS = 3


def workloads(medium: Workload) -> list[Workload]:
    return [
        replace(medium, name="Llama", family="llama"),
        replace(medium, name="8 experts", family="mixtral"),
        replace(medium, name="dropout 0.1", dropout=0.1),
        replace(medium, name="sequence 4,096", layers=2, seq_len=4096, batch=2),
    ]


def models(works: dict[str, Workload], rounds: int) -> None:
    table("Model", "Layout", "mpar, tokens/s", "PyTorch, tokens/s", "Ratio")
    for work in workloads(works["medium"]):
        for name, ranks in (("1 rank, 1 thread", 1), ("dp 2", 2)):
            sides = {side: partial(side, work, ranks, steps=STEPS) for side in (run_mpar, run_torch)}
            ours, theirs = alternate(rounds, sides).values()
            tolerance = 0.02 if work.dropout else 1e-3  # the two sides draw different masks
            if abs(ours.loss - theirs.loss) > tolerance:
                sys.exit(f"{work.name}, {name}: mpar reached loss {ours.loss}, and PyTorch {theirs.loss}")
            rates = [f"{work.tokens / side.seconds:,.0f}" for side in (ours, theirs)]
            row(work.name, name, *rates, f"{theirs.seconds / ours.seconds:.2f}x")
