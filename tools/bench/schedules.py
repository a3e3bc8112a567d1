"""The benchmark's section on pipeline schedules: each one's measured gain over 1F1B, beside the plan's prediction."""

import json
import sys
from functools import partial

from tools.bench.axes import in_turn
from tools.bench.runs import Workload, row, run, run_mpar, table

MICRO_BATCHES = 4
NAMES = ("1f1b", "interleaved", "zb-h1", "zb-v", "dualpipe-v")


def schedules(works: dict[str, Workload], rounds: int) -> None:
    """A small vocabulary keeps the chunks alike, so that the idle time is the schedule's own."""
    work = Workload("even", 8, 384, 6, 256, 8, 256, works["medium"].scratch, micro_batch=8 // MICRO_BATCHES)
    flags = f"--json --ranks 2 --pp 2 --seq_len {work.seq_len} --global_batch_size {work.batch}".split()
    flags += ["--gradient_accumulation_steps", str(MICRO_BATCHES), "--model", str(work.folder)]
    planned = json.loads(run([[sys.executable, "-m", "mpar.plan", *flags]]))["schedules"]
    lengths = {entry["schedule"]: entry["step_flops"] for entry in planned}

    found = in_turn(rounds, {name: partial(run_mpar, work, 2, steps=5, pp=2, schedule=name) for name in NAMES})
    table(f"2 ranks, {MICRO_BATCHES} micro-batches", "Tokens/s", "Against 1f1b", "Predicted", "Peak, MB")
    for name, (seconds, peak) in found.items():
        gains = (found["1f1b"][0] / seconds, lengths["1f1b"] / lengths[name])
        row(name, f"{work.tokens / seconds:,.0f}", *(f"{gain:.2f}x" for gain in gains), f"{peak / 1e6:,.0f}")
