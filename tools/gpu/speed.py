"""The timed rows of `make gpu-check`: GPT-2 124M at 16 x 1,024 tokens, with the micro-batch that mpar picks.

A rate counts only if the loss after the timed steps is the one that float32 reaches.
"""

import json
import statistics
from functools import partial
from typing import Any

import numpy as np

from tools.bench.runs import Result, Workload, run_mpar, run_torch
from tools.gpu.row import IS_TINY, RANK_PROGRAM, SCRATCH, Row, require, require_cudnn

H100_FLOPS = 989e12  # dense bfloat16
LOSS_TOLERANCE = 0.01  # between bfloat16 and float32
STEPS = 2 if IS_TINY else 24
SIZES = (1, 16, 2, 4, 2, 11) if IS_TINY else (12, 768, 12, 1024, 16, 50257)
NOTES = SCRATCH / "speed.json"  # what the earlier rows found: the loss and the rate of each run


def workload(variant: str) -> Workload:
    return Workload("124M", *SIZES, SCRATCH, dropout=0.1 if variant == "dropout" else 0.0)


def documents(work: Workload) -> str:
    """The workload's tokens, cut into documents of 10% to 90% of a sequence."""
    tokens = np.load(work.folder / "tokens.npy")
    lengths = np.random.default_rng(0).integers(work.seq_len // 10, work.seq_len * 9 // 10, len(tokens)) + 2
    ends = np.cumsum(lengths)
    rows = np.split(tokens, ends[ends < len(tokens)])[:-1]
    path = SCRATCH / "documents.jsonl"
    path.write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))
    return str(path)


def run_ours(variant: str, dtype: str) -> Result:
    work = workload(variant)
    packed: dict[str, Any] = {"data": documents(work), "pack_documents": True} if variant == "packed" else {}
    program = [*RANK_PROGRAM, "nothing"]
    return run_mpar(work, steps=STEPS, program=program, device="cuda", dtype=dtype, **packed)


def noted(name: str, result: Result | None = None) -> dict[str, float]:
    """Keep a run's figures for the later rows; or without `result`, get them, if it has been run."""
    notes = json.loads(NOTES.read_text()) if NOTES.exists() else {}
    if result:
        rate = workload("plain").tokens / statistics.median(result.seconds[STEPS // 3 :])
        notes[name] = {"loss": result.loss, "rate": rate}
        NOTES.write_text(json.dumps(notes))
    return dict(notes.get(name, {}))


def judged(name: str, variant: str, result: Result) -> str:
    float32 = noted(f"{variant} float32") or noted(f"{variant} float32", run_ours(variant, "float32"))
    rate = noted(name, result)["rate"]
    losses = f"loss {result.loss:.3f} against float32's {float32['loss']:.3f}"
    require(abs(result.loss / float32["loss"] - 1) <= LOSS_TOLERANCE, losses)
    mfu = rate * workload(variant).flops_per_token / H100_FLOPS
    return f"{rate:,.0f} tokens/s, MFU {mfu:.1%} of an H100, {rate / float32['rate']:.1f}x mpar's float32, {losses}"


def check_mpar(variant: str) -> str:
    result = run_ours(variant, "bfloat16")
    require_cudnn(result.printed)
    return judged(variant, variant, result)


def check_torch(compiled: bool) -> str:
    device = "cpu" if IS_TINY else "cuda"
    result = run_torch(workload("plain"), steps=STEPS, dtype="bfloat16", device=device, compiled=compiled)
    detail = judged("torch", "plain", result)
    ours = noted("plain")
    return f"{detail}; mpar is {ours['rate'] / noted('torch')['rate']:.2f}x" if ours else detail


def speed_rows() -> dict[str, Row]:
    checks = {
        "mpar": (partial(check_mpar, "plain"), ()),
        "torch.compile": (partial(check_torch, True), ("torch",)),
        "PyTorch eager": (partial(check_torch, False), ("torch",)),
        "mpar with dropout": (partial(check_mpar, "dropout"), ()),
        "mpar, packed": (partial(check_mpar, "packed"), ()),
    }
    return {
        f"GPT-2 124M bfloat16, {side}": Row(check, ("Ampere", *needs), is_timed=True)
        for side, (check, needs) in checks.items()
    }
