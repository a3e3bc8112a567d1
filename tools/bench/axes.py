"""The benchmark's sections on ZeRO's stages and on context parallelism."""

import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial

from tools.bench.runs import Result, Workload, row, run_mpar, run_torch, table


def in_turn(rounds: int, sides: Mapping[str, Callable[[], Result]]) -> dict[str, tuple[float, int]]:
    """Each side's median step in seconds, and its peak bytes. All must reach the same loss."""
    results = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    losses = {name: result.loss for name, result in results[0].items()}
    if max(losses.values()) - min(losses.values()) > 1e-3:
        sys.exit(f"the sides reached different losses: {losses}")
    return {
        name: (
            statistics.median(seconds for found in results for seconds in found[name].seconds[1:]),
            max(found[name].peak_bytes for found in results),
        )
        for name in sides
    }


def zero(works: dict[str, Workload], rounds: int) -> None:
    deep = Workload("101M", 31, 512, 8, 128, 4, 8192, works["124M"].scratch)
    table("Model, 4 ranks", "Sharding", "Peak, MB", "Against ZeRO-1's", "Tokens/s", "Against FSDP2's")
    for work in (deep, Workload("124M, batch 4 x 128", 12, 768, 12, 128, 4, 50257, deep.scratch)):
        sides = {f"ZeRO-{stage}": partial(run_mpar, work, 4, steps=3, shard=4, zero=stage) for stage in (1, 2, 3)}
        found = in_turn(rounds, sides | {"PyTorch FSDP2": partial(run_torch, work, 4, steps=3, shard=4, zero=3)})
        for name, (seconds, peak) in found.items():
            memory = (f"{peak / 1e6:,.0f}", f"{peak / found['ZeRO-1'][1]:.2f}x")
            speed = (f"{work.tokens / seconds:,.0f}", f"{found['PyTorch FSDP2'][0] / seconds:.2f}x")
            row(work.name, name, *memory, *speed)


def context(works: dict[str, Workload], rounds: int) -> None:
    """What is not activations is the peak of the same layout on a sequence of 16."""
    long = Workload("long", 4, 256, 4, 8192, 1, 256, works["small"].scratch)
    short = Workload("short", 4, 256, 4, 16, 1, 256, long.scratch)
    layouts: dict[str, dict[str, int | str]] = {"1 rank": {"ranks": 1}}
    for cp in (2, 4):
        layouts |= {f"cp {cp}, {mode}": {"ranks": cp, "cp": cp, "cp_mode": mode} for mode in ("ring", "ulysses")}
    found = in_turn(rounds, {name: partial(run_mpar, long, steps=3, **layout) for name, layout in layouts.items()})
    activations = {
        name: found[name][1] - run_mpar(short, steps=3, **layout).peak_bytes for name, layout in layouts.items()
    }
    table("Sequence 8,192", "Tokens/s", "Against 1 rank", "Activations, MB", "Against 1 rank's")
    for name, (seconds, _) in found.items():
        speed = (f"{long.tokens / seconds:,.0f}", f"{found['1 rank'][0] / seconds:.2f}x")
        row(name, *speed, f"{activations[name] / 1e6:,.0f}", f"{activations[name] / activations['1 rank']:.2f}x")
