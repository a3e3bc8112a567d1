"""`make gpu-check`: everything that needs a real GPU, in one table. It needs one GPU and no network.

A check that fails or runs out of time is reported, and the rest go on. The whole takes at most 8 minutes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from bench_runs import Workload, metrics_of, run, run_mpar, run_torch

DEADLINE = time.monotonic() + 8 * 60
H100_FLOPS = 989e12  # dense bfloat16

OPS = """
import json, sys
import numpy as np
from mpar.arrays import dtype_named, widened
from mpar.ops import Ops
from mpar.ops.fused.gpu import GpuOps
from mpar.ops.fused.selfcheck import CASES, share_of_tolerance
dtype, shares = dtype_named(sys.argv[1]), {}
for name in CASES:
    try:
        grads = {dtype, widened(dtype)}
        shares[name] = float(np.max([share_of_tolerance(name, GpuOps(dtype, g), g, Ops("float64")) for g in grads]))
    except Exception as error:
        shares[name] = f"{type(error).__name__}: {error}"[:200]
print(json.dumps(shares))
"""

# NCCL refuses two ranks on one GPU unless it takes them to be on different hosts. They then talk over loopback.
AS_SEPARATE_HOSTS = """
import os, runpy
from mpar.launch import launched_as
os.environ.update(NCCL_HOSTID=f"rank{launched_as()[2]}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
runpy.run_module("mpar.train", run_name="__main__")
"""
LAYOUTS = {
    1: "--tp 1",
    2: "--tp 2 --sequence_parallel",
    4: "--pp 2 --shard 2 --sharding_parallel_config split_param sharding_comm_overlap",
}


def time_left(most):
    return max(min(most, DEADLINE - time.monotonic()), 0.01)


def check_ops(dtype):
    shares = json.loads(run([[sys.executable, "-c", OPS, dtype]], timeout=time_left(60)))
    failed = {name: share for name, share in shares.items() if isinstance(share, str) or not share <= 1}
    return not failed, str(failed) if failed else "% of tolerance: " + ", ".join(
        f"{n} {s:.0%}" for n, s in shares.items()
    )


def train(scratch, small, ranks, flags):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    common = f"--model tiny-llama --data synthetic --max_steps 2 --dropout 0.1 --save_steps 0 --hang_timeout 30 {small}"
    command = ["mpirun", "-n", str(ranks), sys.executable, "-c", AS_SEPARATE_HOSTS, "--output_dir", str(folder)]
    run([[*command, *f"{common} {flags}".split()]], timeout=time_left(60))
    return metrics_of(folder), json.loads((folder / "summary.json").read_text())


def check_ranks(train, reference, ranks, comm):
    lines, summary = train(ranks, f"--dtype float64 --device cuda --comm {comm} {LAYOUTS[ranks]}")
    error = max(abs(a[key] - b[key]) for a, b in zip(lines, reference, strict=True) for key in ("loss", "grad_norm"))
    return error < 1e-10, f"loss and norm within {error:.0e} of the CPU's; {summary['device']}"


def check_digest(train):
    cpu, gpu = (train(1, f"--exact --device {device}")[1]["digest"] for device in ("cpu", "cuda"))
    return cpu == gpu, f"CPU {cpu[:16]}, GPU {gpu[:16]}"


def check_speed(work, rates, rehearsal, side):
    settings = {"steps": 2 if rehearsal else 12, "dtype": "bfloat16", "timeout": time_left(150)}
    if side == "mpar":
        result = run_mpar(work, device="cuda", **settings)
    else:
        result = run_torch(work, device="cpu" if rehearsal else "cuda", compiled=side == "torch.compile", **settings)
    rates[side] = rate = work.tokens / statistics.median(result.seconds[len(result.seconds) // 3 :])
    ratio = f"; mpar is {rates['mpar'] / rate:.2f}x" if side != "mpar" and "mpar" in rates else ""
    mfu = rate * work.flops_per_token / H100_FLOPS
    return True, f"{rate:,.0f} tokens/s, MFU {mfu:.1%} of an H100, loss {result.loss:.3f}{ratio}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearsal", action="store_true", help="tiny sizes and PyTorch on the CPU, to test this script"
    )
    rehearsal = parser.parse_args().rehearsal
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        small = partial(train, scratch, "--seq_len 3 --global_batch_size 2" if rehearsal else "--global_batch_size 8")
        reference = small(1, "--dtype float64 --device cpu")[0]
        sizes = (1, 8, 2, 4, 2, 11) if rehearsal else (12, 768, 12, 1024, 16, 50257)
        work, rates = Workload("124M", *sizes, Path(scratch), micro_batch=sizes[4]), {}
        checks = {
            f"ops in {dtype} against float64": partial(check_ops, dtype) for dtype in ("float32", "bfloat16", "float16")
        }
        for comm, path in (("mpi", "staged"), ("nccl", "NCCL")):
            checks |= {
                f"{ranks} rank(s), {path}": partial(check_ranks, small, reference, ranks, comm) for ranks in LAYOUTS
            }
        checks["exact digest"] = partial(check_digest, small)
        for side in ("mpar", "PyTorch eager", "torch.compile"):
            checks[f"GPT-2 124M bfloat16, {side}"] = partial(check_speed, work, rates, rehearsal, side)
        print(f"| {'check':36} | result | detail\n|---|---|---")
        passed = []
        for name, check in checks.items():
            try:
                ok, detail = check()
            except (RuntimeError, subprocess.TimeoutExpired, OSError, ValueError) as error:
                ok, detail = False, " ".join(str(error).split())[-300:]
            passed.append(ok)
            print(f"| {name:36} | {'ok' if ok else 'FAIL':6} | {detail}", flush=True)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
