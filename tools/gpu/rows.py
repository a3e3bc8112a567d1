"""The rows of `make gpu-check`. Each returns what it measured, or raises `Failed`.

`rows.py SCRATCH full|tiny [ROW]` runs one row, or lists them all with what each needs.
"""

import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpar.arrays import dtype_named, widened
from mpar.files.pack import Pack, write_manifest
from mpar.golden.compare import compare
from mpar.golden.tolerance import measure
from mpar.job.options import DTYPES
from mpar.kernels.selfcheck import CASES, share_of_tolerance
from mpar.ops import Ops
from tools.bench.runs import Result, Workload, run_mpar, run_torch
from tools.gpu.rank import OVER_LOOPBACK

SCRATCH, IS_TINY = Path(sys.argv[1]), sys.argv[2] == "tiny"
RANK_PROGRAM = [sys.executable, str(Path(__file__).with_name("rank.py"))]
H100_FLOPS = 989e12  # dense bfloat16
LOSS_TOLERANCE = 0.01  # between bfloat16 and float32, after the timed steps

HIDDEN, SEQ_LEN = (8, 8) if IS_TINY else (128, 300)  # 300 is more than one tile of attention
SHAPE = {"num_hidden_layers": 2, "hidden_size": HIDDEN, "num_attention_heads": 4, "vocab_size": 61}
LLAMA = SHAPE | {"intermediate_size": 2 * HIDDEN + 3, "num_key_value_heads": 2}
MODELS = {"gpt2": SHAPE, "llama": LLAMA, "mixtral": LLAMA | {"num_local_experts": 4}}
# These have no dropout, and heads of a size that cuDNN takes. Their rows fail if attention goes another way.
WIDE = {"hidden_size": max(HIDDEN, 32)}
FOR_CUDNN = {
    "gpt2+": SHAPE | WIDE,
    "llama+": LLAMA | WIDE,
    "mistral+": LLAMA | WIDE | {"sliding_window": 3 if IS_TINY else 100},
}
MODELS |= FOR_CUDNN
OVERLAP = "--pipeline_parallel_config enable_dp_comm_overlap enable_overlap_p2p_comm"
V2 = "--sharding_parallel_config split_param"
ULYSSES = "--cp 2 --cp_mode ulysses"
# Ranks, what carries the arrays, model, type, flags. Experts run in a wide type, as rounding can reroute a token.
LAYOUTS = {
    "1 rank: GPT-2 float32": (1, "", "gpt2", "float32", ""),
    "1 rank: Llama bfloat16": (1, "", "llama", "bfloat16", ""),
    "1 rank: GPT-2 float16": (1, "", "gpt2", "float16", ""),
    "1 rank: experts float64": (1, "", "mixtral", "float64", ""),
    "2 ranks, staged: tp, bfloat16": (2, "staged", "llama", "bfloat16", "--tp 2"),
    "4 ranks, staged: pp x shard, float32": (4, "staged", "gpt2", "float32", "--pp 2 --shard 2"),
    "2 ranks, NCCL: tp and sequence, bfloat16": (2, "NCCL", "llama", "bfloat16", "--tp 2 --sequence_parallel"),
    "2 ranks, NCCL: dp, float16": (2, "NCCL", "gpt2", "float16", f"--tp 1 {OVERLAP}"),
    "4 ranks, NCCL: pp x shard, float32": (4, "NCCL", "gpt2", "float32", f"--pp 2 --shard 2 {V2} {OVERLAP}"),
    "4 ranks, NCCL: experts x tp, float64": (4, "NCCL", "mixtral", "float64", "--tp 2 --use_moe"),
    "4 ranks, staged: ring x ZeRO-3, bfloat16": (4, "staged", "llama", "bfloat16", "--cp 2 --zero 3"),
    "4 ranks, staged: Ulysses x ep x ZeRO-2, float64": (
        4,
        "staged",
        "mixtral",
        "float64",
        f"{ULYSSES} --ep 2 --zero 2",
    ),
    "4 ranks, staged: shared key heads, float32": (4, "staged", "llama", "float32", "--tp 4"),
    "4 ranks, NCCL: ring x ZeRO-3, float32": (4, "NCCL", "gpt2", "float32", f"--cp 2 --zero 3 {OVERLAP}"),
    "4 ranks, NCCL: Ulysses x ep x ZeRO-2, float64": (4, "NCCL", "mixtral", "float64", f"{ULYSSES} --ep 2 --zero 2"),
    "4 ranks, NCCL: shared key heads, bfloat16": (4, "NCCL", "llama", "bfloat16", "--tp 4"),
    "2 ranks, staged: zb-h1, bfloat16": (2, "staged", "gpt2", "bfloat16", "--pp 2 --schedule zb-h1"),
    "1 rank, cuDNN: GPT-2 bfloat16": (1, "", "gpt2+", "bfloat16", ""),
    "1 rank, cuDNN: a window, float16": (1, "", "mistral+", "float16", ""),
    "2 ranks, NCCL, cuDNN: 16-bit tp sums": (2, "NCCL", "llama+", "bfloat16", "--tp 2 --tp_reduce_16bit"),
    "2 ranks, NCCL, cuDNN: a window on a ring": (2, "NCCL", "mistral+", "bfloat16", "--cp 2"),
}


class Failed(Exception):
    pass


def require(condition: object, detail: str) -> str:
    if not condition:
        raise Failed(detail)
    return detail


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH))


def launch(ranks: int, model: str, flags: str, out: Path, plant: str = "nothing") -> subprocess.CompletedProcess[str]:
    """Two steps of a small model."""
    config = SCRATCH / f"{model}.json"
    config.write_text(json.dumps(MODELS[model] | {"model_type": model.rstrip("+")}))
    dropout = 0 if model in FOR_CUDNN else 0.1
    common = f"--data synthetic --seq_len {SEQ_LEN} --global_batch_size 4 --max_steps 2 --save_steps 0"
    common += f" --dropout {dropout}"
    words = ["--model", str(config), "--output_dir", str(out), *shlex.split(f"{common} --hang_timeout 60 {flags}")]
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    return subprocess.run([*launcher, *RANK_PROGRAM, plant, *words], capture_output=True, text=True)


def require_cudnn(printed: str) -> None:
    declined = [line for line in printed.splitlines() if "mpar's own" in line]
    require(not declined, " ".join(declined))


def train(ranks: int, model: str, flags: str, out: Path | None = None, *, pack: Path | None = None) -> dict[str, Any]:
    """The run's summary."""
    out = out or new_folder()
    done = launch(ranks, model, flags + (f" --golden {shlex.quote(str(pack))}" if pack else ""), out)
    require(done.returncode == 0, done.stderr)
    if model in FOR_CUDNN and "--device cuda" in flags:
        require_cudnn(done.stdout)
    return json.loads((out / "summary.json").read_text())


def reference_pack(model: str, dtype: str) -> Path:
    """The CPU's float64, with the tolerances of `dtype`. Rows share it."""
    folder = SCRATCH / f"pack-{model}"
    if not folder.exists():
        train(1, model, "--device cpu --dtype float64", pack=(draft := new_folder()))
        draft.rename(folder)
    pack = Pack(folder)
    if dtype not in pack.manifest["tolerances"]:
        pack.manifest["tolerances"][dtype] = measure(pack, dtype)
        write_manifest(folder, pack.manifest)
    return folder


def check_ops(name: str) -> str:
    from mpar.kernels.cuda import gpu_ops

    dtype, shares = dtype_named(name), {}
    for grad_dtype in {dtype, widened(dtype)}:
        ops = gpu_ops(dtype, grad_dtype)
        for case in CASES:
            share = share_of_tolerance(case, ops, grad_dtype, Ops("float64"))
            shares[case] = float(np.maximum(share, shares.get(case, 0)))  # which keeps a NaN
    if failed := {case: share for case, share in shares.items() if not share <= 1}:
        raise Failed(", ".join(f"{case} is at {share:.3g} times its tolerance" for case, share in failed.items()))
    worst = max(shares, key=shares.__getitem__)
    return f"{len(shares)} {ops.description}; the closest, {worst}, used {shares[worst]:.0%} of its tolerance"


def check_communicator() -> str:
    """With one rank each call is a copy, which proves the binding's arguments and needs no MPI."""
    import cupy
    from cupy.cuda import nccl

    from mpar.comm.nccl import NcclTransport

    cupy.cuda.Device(0).use()
    transport = NcclTransport(0, 1, nccl.get_unique_id(), cupy.cuda.Stream(non_blocking=True))
    calls = {
        "all_reduce": lambda x, y: transport.all_reduce(x, "sum"),
        "reduce": lambda x, y: transport.reduce(x, 0, "max"),
        "broadcast": lambda x, y: transport.broadcast(x, 0),
        "reduce_scatter": lambda x, y: transport.reduce_scatter(x, "sum"),
        "all_gather": lambda x, y: transport.all_gather(x),
        "exchange": lambda x, y: transport.exchange([(x, 0)], [(y, 0)]),
    }
    for dtype in map(dtype_named, DTYPES):
        values = np.arange(101).astype(dtype)
        for name, call in calls.items():
            x, y = cupy.asarray(values), cupy.zeros(101, dtype)
            request = call(x, y)
            request.ready()
            while not request.finished():
                pass
            result = y if name == "exchange" else x
            require(np.array_equal(result.get(), values), f"{name} changed its {dtype.name} values")
    transport.comm.destroy()
    return f"{len(calls)} calls in {len(DTYPES)} types, NCCL {nccl.get_version()}"


def check_layout(ranks: int, path: str, model: str, dtype: str, flags: str) -> str:
    """Every tensor of both steps, against the CPU's."""
    comm = {"": "auto", "staged": "mpi", "NCCL": "nccl"}[path]
    summary = train(ranks, model, f"--device cuda --comm {comm} --dtype {dtype} {flags}", pack=(found := new_folder()))
    require("CuPy" in summary["device"] and path in summary["device"], f"it ran with {summary['device']}")
    verdicts = [compare(reference_pack(model, dtype), found, step=step, strict=True) for step in (1, 2)]
    for verdict in verdicts:
        require(verdict.ok, " ".join(verdict.text().splitlines()[:3]))
    shares = [figures["share"] for verdict in verdicts for figures in verdict.tensors.values()]
    return f"{len(shares)} tensors within {max(shares):.0%} of their tolerances; {summary['device']}"


def check_repeats(model: str, flags: str) -> str:
    """No atomics: two runs give the same bits."""
    packs = [new_folder(), new_folder()]
    for pack in packs:
        train(1, model, f"--device cuda {flags}", pack=pack)
    first, second = (Pack(pack).manifest["steps"]["2"]["checksums"] for pack in packs)
    differing = [key for key in first if first[key] != second[key]]
    return require(not differing, f"{len(differing)} of {len(first)} tensors differ between two runs")


def check_digest(first_leg: tuple[int, str], second_leg: tuple[int, str], rule: str = "") -> str:
    """A save after step 1 and a resume, under --exact. A leg is its ranks and flags."""
    out, exact = new_folder(), f"--exact --device cuda --save_steps 1 {rule}"
    train(first_leg[0], "llama", f"{exact} {first_leg[1]} --stop_after 1", out)
    gpu = train(second_leg[0], "llama", f"{exact} {second_leg[1]} --resume", out)["digest"]
    cpu = train(1, "llama", f"--exact --device cpu {rule}")["digest"]
    return require(cpu == gpu, f"CPU {cpu[:16]}, GPU {gpu[:16]}")


def check_report(ranks: int, plant: str, flags: str, words: str) -> str:
    """The job must end by itself, with one report that has these words."""
    done = launch(ranks, "gpt2", f"--device cuda {flags}", new_folder(), plant)
    reports = [line for line in done.stderr.splitlines() if line.startswith("mpar: ")]
    require(done.returncode and len(reports) == 1 and words in done.stderr, f"status {done.returncode}: {done.stderr}")
    return reports[0]


def run_minimal(ranks: int, *words: object) -> None:
    """`words` are Python's arguments. With too few GPUs, each rank tells NCCL that it has a host of its own."""
    import cupy

    is_short = cupy.cuda.runtime.getDeviceCount() < ranks
    command = ["mpirun"]
    for rank in range(ranks):
        settings = OVER_LOOPBACK | {"NCCL_HOSTID": f"rank{rank}"} if is_short else {}
        command += ["-n", "1", "env", *map("=".join, settings.items()), sys.executable, *map(str, words), ":"]
    done = subprocess.run(command[:-1], capture_output=True, text=True)
    require(done.returncode == 0, done.stderr)


def minimal_pack() -> Path:
    """A thorough pack of mpar.minimal's model, from the engine on the CPU. Rows share it."""
    pack = SCRATCH / "pack-minimal"
    if not pack.exists():
        run_minimal(1, "-m", "mpar.minimal", "--tp", 1, "--pp", 1, "--steps", 0, "--save", saved := new_folder())
        config = SCRATCH / "minimal.json"
        config.write_text(json.dumps(json.loads((saved / "metadata.json").read_text())["model_config"]))
        flags = "--thorough --data synthetic --seq_len 16 --global_batch_size 24 --device cpu --tolerances float32"
        run_minimal(1, "-m", "mpar.golden", "write", pack, "--model", config, *flags.split())
    return pack


def check_minimal(first_leg: tuple[int, str], second_leg: tuple[int, str]) -> str:
    """Step 1, a save, a resume and the other steps, against the engine's pack. A leg is its ranks and flags."""
    pack, dump, saved = minimal_pack(), new_folder(), new_folder()
    candidate = [Path(__file__).parents[1] / "minimal_candidate.py", pack, dump, "--device", "cuda"]
    run_minimal(first_leg[0], *candidate, *first_leg[1].split(), "--steps", 1, "--save", saved)
    run_minimal(second_leg[0], *candidate, *second_leg[1].split(), "--resume", saved)
    verdict = compare(pack, dump, strict=True)
    require(verdict.ok and verdict.steps == [1, 2, 3], " ".join(verdict.text().splitlines()[:3]))
    worst = max(figures["share"] for figures in verdict.tensors.values())
    return f"3 steps; the last one's {len(verdict.tensors)} tensors are within {worst:.0%} of their tolerances"


def check_speed(side: str) -> str:
    """A rate counts only if the loss after the timed steps is the one that mpar's plain float32 ops reach."""
    sizes = (1, 8, 2, 4, 2, 11) if IS_TINY else (12, 768, 12, 1024, 16, 50257)
    work, steps = Workload("124M", *sizes, SCRATCH, micro_batch=sizes[4]), 2 if IS_TINY else 12

    def mpar(**options: Any) -> Result:
        return run_mpar(work, steps=steps, program=[*RANK_PROGRAM, "nothing"], device="cuda", **options)

    notes = SCRATCH / "speed.json"
    known = json.loads(notes.read_text()) if notes.exists() else {}
    if "loss" not in known:
        known["loss"] = mpar(fused_kernels=False, micro_batch=2).loss
    if side == "mpar":
        result = mpar(dtype="bfloat16")
    else:
        device = "cpu" if IS_TINY else "cuda"
        result = run_torch(work, steps=steps, dtype="bfloat16", device=device, compiled=side == "torch.compile")
    known[side] = rate = work.tokens / statistics.median(result.seconds[steps // 3 :])
    notes.write_text(json.dumps(known))
    losses = f"loss {result.loss:.3f} against float32's {known['loss']:.3f}"
    require(abs(result.loss / known["loss"] - 1) <= LOSS_TOLERANCE, losses)
    ratio = f"; mpar is {known['mpar'] / rate:.2f}x" if side != "mpar" and "mpar" in known else ""
    return f"{rate:,.0f} tokens/s, MFU {rate * work.flops_per_token / H100_FLOPS:.1%} of an H100, {losses}{ratio}"


def all_rows() -> dict[str, tuple[str, Callable[[], str]]]:
    """Each row's name, what it needs besides a GPU, and its check."""
    rows: dict[str, tuple[str, Callable[[], str]]] = {}
    for dtype in DTYPES:
        rows[f"ops in {dtype} against float64"] = ("", partial(check_ops, dtype))
    rows["1 rank, NCCL: a communicator and each call"] = ("", check_communicator)
    alone = (1, "--tp 1 --pp 1")
    rows["mpar.minimal: 1 rank, with a resume"] = ("mpi", partial(check_minimal, alone, alone))
    minimal_legs = (4, "--tp 2 --pp 2"), (3, "--tp 1 --pp 1")
    rows["mpar.minimal: tp x pp, resumed on 3 replicas"] = ("mpi", partial(check_minimal, *minimal_legs))
    for name, layout in LAYOUTS.items():
        rows[name] = ("mpi" if layout[0] > 1 else "", partial(check_layout, *layout))
    rows["the fused ops repeat to the bit"] = ("", partial(check_repeats, "gpt2", ""))
    rows["cuDNN repeats to the bit"] = ("", partial(check_repeats, "llama+", "--bf16"))
    rows["the plain ops repeat to the bit"] = ("", partial(check_repeats, "gpt2", "--fused_kernels false"))
    rows["exact digest: save and resume on 1 rank"] = ("", partial(check_digest, (1, ""), (1, "")))
    legs = (4, "--tp 2 --shard 2 --comm nccl --use_async_save"), (2, "--pp 2 --comm nccl")
    rows["exact digest: save on 4 ranks, resume on 2"] = ("mpi", partial(check_digest, *legs))
    muon = partial(check_digest, *legs, "--optim muon --freeze *.k_proj.*")
    rows["exact digest: the same under Muon, with frozen keys"] = ("mpi", muon)
    hang = partial(check_report, 2, "hang", "--tp 2 --comm nccl --hang_timeout 15", "rank 0 waits for rank 1")
    rows["a hang is reported"] = ("mpi", hang)
    rows["a device error is reported"] = ("real GPU", partial(check_report, 1, "trap", "", "the GPU failed"))
    for side, need in (("mpar", ""), ("PyTorch eager", "torch"), ("torch.compile", "torch")):
        rows[f"GPT-2 124M bfloat16, {side}"] = (need, partial(check_speed, side))
    return rows


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps({name: need for name, (need, _) in all_rows().items()}))
    else:
        try:
            print(all_rows()[sys.argv[3]][1]())
        except Failed as failure:
            sys.exit(str(failure))
