"""`make bench`: mpar and PyTorch in turn, on the same model, batch and threads. It prints Markdown tables.

Each figure is the median over the steps of all rounds, leaving out each run's first. The whole takes about
ten minutes on 2 cores; name sections to run only those.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from bench_runs import TOOLS, Workload, run, run_mpar, run_torch, thread_settings

from mpar.launch import usable_cores

CORES = len(usable_cores())
MODELS = {"small": (4, 128, 4, 128, 16, 256), "medium": (6, 384, 6, 256, 8, 8192), "124M": (12, 768, 12, 256, 2, 50257)}
STEPS = {"small": 9, "medium": 4}

MATMUL = """
import sys, time
library = __import__(sys.argv[1])
a, times = library.ones((2048, 2048), dtype=library.float32), []
for _ in range(7):
    began = time.perf_counter()
    a @ a
    times.append(time.perf_counter() - began)
print(2 * 2048**3 / sorted(times)[3])
"""


def table(*head):
    print(f"\n| {' | '.join(head)} |\n|{'---|' * len(head)}")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def matmul_rate(library, threads):
    return float(run([[sys.executable, "-c", MATMUL, library]], [thread_settings(threads)]))


def alternate(rounds, *sides):
    """For each side: its median step, its last loss, and its median time to launch. The sides take turns."""
    results = zip(*([side() for side in sides] for _ in range(rounds)), strict=True)
    return [
        (
            statistics.median(s for r in runs for s in r.seconds[1:]),
            runs[0].loss,
            statistics.median(r.launch_seconds for r in runs),
        )
        for runs in results
    ]


def layouts(work):
    """The head weighs as much as two of medium's blocks, so its last stage gets fewer."""
    pipeline = {"pp": 2, "pp_split": "4,2" if work.name == "medium" else "2,2"}
    return {
        "1 rank, 1 thread": {"ranks": 1},
        f"1 rank, {CORES} threads": {"ranks": 1, "threads": CORES},
        "dp 2": {"ranks": 2},
        "shard 2": {"ranks": 2, "shard": 2},
        "tp 2": {"ranks": 2, "tp": 2},
        "pp 2": {"ranks": 2, **pipeline, "micro_batch": work.batch // 8},
        "8 ranks": {"ranks": 8, "tp": 2, "shard": 2, **pipeline, "micro_batch": work.batch // 8},
    }


def speed(works, rounds):
    table("Threads", "NumPy sgemm, GFLOP/s", "PyTorch sgemm, GFLOP/s")
    for threads in {1, CORES}:
        row(threads, *(f"{matmul_rate(library, threads) / 1e9:.0f}" for library in ("numpy", "torch")))
    table("Model", "Layout", "mpar, tokens/s", "PyTorch, tokens/s", "Ratio", "Against mpar on 1 thread", "Launch, s")
    for work in (works["small"], works["medium"]):
        cases = [(name, layout, {}) for name, layout in layouts(work).items()]
        for name, layout, extra in [*cases, ("1 rank, 1 thread, torch.compile", {"ranks": 1}, {"compiled": True})]:
            settings = {"steps": STEPS[work.name], **layout}
            sides = (lambda w=work, s=settings: run_mpar(w, **s), lambda w=work, s=settings | extra: run_torch(w, **s))
            (ours, loss, launch), (theirs, their_loss, their_launch) = alternate(1 if extra else rounds, *sides)
            if abs(loss - their_loss) > 1e-3:
                sys.exit(f"{work.name}, {name}: mpar reached loss {loss}, and PyTorch {their_loss}")
            if layout == {"ranks": 1} and not extra:
                alone, share = ours, work.tokens * work.flops_per_token / ours / matmul_rate("numpy", 1)
                name += f" ({share:.0%} of sgemm)"
            rates = (f"{work.tokens / seconds:,.0f}" for seconds in (ours, theirs))
            row(
                work.name,
                name,
                *rates,
                f"{theirs / ours:.2f}x",
                f"{alone / ours:.2f}x",
                f"{launch:.1f} / {their_launch:.1f}",
            )


def memory(works, rounds):
    table("124M, batch 2 x 256", "mpar peak, MB", "PyTorch peak, MB", "Ratio")
    for name, layout in {"1 rank": {"ranks": 1, "threads": CORES}, "shard 2": {"ranks": 2, "shard": 2}}.items():
        ours, theirs = (side(works["124M"], steps=2, **layout).peak_bytes for side in (run_mpar, run_torch))
        row(name, f"{ours / 1e6:,.0f}", f"{theirs / 1e6:,.0f}", f"{ours / theirs:.2f}x")
    table("Optimizer state of the fullest rank, MB", "shard 1", "shard 2", "shard 4", "shard 8")
    for form, words in (("V1", ""), ("V2", "split_param")):
        flags = ["-m", "mpar.plan", "--model", "gpt2-124m", "--json", "--sharding_parallel_config", words]
        plans = (json.loads(run([[sys.executable, *flags, "--ranks", n, "--shard", n]])) for n in "1248")
        row(form, *(f"{max(rank['optimizer'] for rank in plan['memory']) / 1e6:.0f}" for plan in plans))


def overheads(works, rounds):
    table("Against plain float32", "Time")
    medium, small = works["medium"], works["small"]
    plain, exact = alternate(1, lambda: run_mpar(medium, steps=4), lambda: run_mpar(medium, steps=2, exact=True))
    row("`--exact`, medium, 1 rank", f"{exact[0] / plain[0]:.1f}x")
    traced = (
        lambda trace=trace: run_mpar(small, 2, steps=15, tp=2, trace=trace) for trace in (None, small.scratch / "trace")
    )
    plain, with_trace = alternate(2 * rounds, *traced)
    row("`--trace`, small, tp 2", f"{with_trace[0] / plain[0]:.3f}x")


def growth(works, rounds):
    table("Ten times the", "Time to launch", "Time in steps", "Peak memory")
    scratch = works["small"].scratch
    base, deep = (Workload(f"{layers} layers", layers, 128, 4, 64, 4, 256, scratch) for layers in (4, 40))
    for name, size in (("less", 10**7), ("more", 10**8)):
        np.resize(np.arange(251, dtype="<u2"), size).tofile(scratch / f"{name}.bin")
    cases = {"steps": (base, 300, "less"), "data (20 to 200 MB)": (base, 30, "more"), "layers": (deep, 30, "less")}
    for name, (work, steps, data) in cases.items():
        (scratch / "less.bin").touch()  # so that it is prepared again
        before = run_mpar(base, steps=30, data=scratch / "less.bin")
        (scratch / "less.bin").touch()
        after = run_mpar(work, steps=steps, data=scratch / f"{data}.bin")
        pairs = zip(*((r.launch_seconds, sum(r.seconds), r.peak_bytes) for r in (after, before)), strict=True)
        row(name, *(f"{a / b:.1f}x" for a, b in pairs))


def checkpoints(works, rounds):
    def side(name, ranks=2):
        command = ["mpirun", "-n", str(ranks), sys.executable, str(TOOLS / "bench_checkpoint.py"), name, folder]
        return json.loads(run([command], [thread_settings(1)]).splitlines()[-1])

    with tempfile.TemporaryDirectory(dir=works["124M"].scratch) as folder:
        ours, theirs, offline = side("mpar"), side("torch"), side("offline", 1)
    table("124M with moments, 2 ranks", "mpar, s", "torch.distributed.checkpoint, s", "Ratio")
    for key in ("save", "load on another layout"):
        row(key, f"{ours[key]:.2f}", f"{theirs[key]:.2f}", f"{theirs.pop(key) / ours.pop(key):.2f}x")
    table("Checkpoint cost", "Measured")
    for name, value in (ours | offline).items():
        row(name, value)


SECTIONS = {section.__name__: section for section in (speed, memory, overheads, growth, checkpoints)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no section is called {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for name in arguments.sections or SECTIONS:
            SECTIONS[name](
                {model: Workload(model, *sizes, Path(scratch)) for model, sizes in MODELS.items()}, arguments.rounds
            )
