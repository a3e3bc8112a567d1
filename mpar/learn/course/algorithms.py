"""The trials of the two labs that are algorithms by themselves. Their formulas in float64 judge them."""

import math
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from mpar.arrays import Array

Find = Callable[[str, str], None]
TOLERANCE = 1e-4  # of a result's largest element. Float32's rounding comes to about a hundredth of this.
LENGTHS = (1000, 1003, 3)
SAMPLES, HEADS, OWN_LENGTH, HEAD_DIM = 2, 2, 8, 512  # keys that are much larger than the scores


def _difference(name: str, found: Array, right: Array) -> str:
    if np.shape(found) != right.shape:
        return f"{name} has shape {list(np.shape(found))}, and should have {list(right.shape)}"
    wrong = ~(np.abs(found - right) <= TOLERANCE * np.abs(right).max())
    if not wrong.any():
        return ""
    first = tuple(int(index) for index in np.argwhere(wrong)[0])
    where = f"{wrong.sum()} of its {wrong.size} elements, first at {list(first)}"
    return f"{name} is wrong in {where}: {found[first]:.6g}, where {right[first]:.6g} is right"


def try_all_reduce(lab: Any, find: Find) -> None:
    comm = MPI.COMM_WORLD
    for length in LENGTHS:
        terms = np.random.default_rng(length).normal(size=(comm.size, length)).astype(np.float32)
        x = terms[comm.rank].copy()
        lab.all_reduce(comm, x)
        copies = set(comm.allgather(x.tobytes()))
        if fault := _difference(f"x of length {length}", x, terms.sum(axis=0, dtype=np.float64)):
            hint = "Do the shares cover a length that the ranks do not divide?" if length != LENGTHS[0] else ""
            find("numbers", f"{fault}. {hint or 'Follow one share round the ring: is each term added to it once?'}")
        elif len(copies) > 1:
            find("numbers", "the ranks' sums differ in their last bits. Let one rank finish each share, and copy that")


def _whole_attention(q: Array, k: Array, v: Array, dout: Array) -> dict[str, Array]:
    scale = 1 / math.sqrt(HEAD_DIM)
    scores = np.where(np.tri(q.shape[-2], dtype=bool), q @ k.mT * scale, -np.inf)
    log_total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    probs = np.exp(scores - log_total)
    dprobs = dout @ v.mT
    dscores = probs * (dprobs - (dprobs * probs).sum(axis=-1, keepdims=True)) * scale
    return {"out": probs @ v, "log_total": log_total, "dq": dscores @ k, "dk": dscores.mT @ q, "dv": probs.mT @ dout}


HINTS = {
    "out": "Is each hop masked by its keys' own positions, and are the earlier sums rescaled when the peak rises?",
    "log_total": "It is over all of a query's keys, and includes the peak.",
    "dq": "The softmax's backward needs a sum over all the keys, which is that of dout * out.",
    "dk": "Every rank has a term of it, and their sum has to end on the keys' owner.",
    "dv": "Every rank has a term of it, and their sum has to end on the values' owner.",
}


def _attend(lab: Any, ring: MPI.Intracomm, find: Find) -> int:
    """Returns the most bytes that a pass has had at once."""
    shape = (4, SAMPLES, HEADS, ring.size * OWN_LENGTH, HEAD_DIM)
    whole = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    pieces = np.arange(shape[3]).reshape(2 * ring.size, -1)
    own = np.concatenate([pieces[ring.rank], pieces[-1 - ring.rank]])
    right = {name: x[..., own, :] for name, x in _whole_attention(*whole.astype(np.float64)).items()}

    def inputs(*arrays: Array) -> list[Array]:
        return [np.ascontiguousarray(x, np.float32) for x in arrays]

    q, k, v, dout = whole[..., own, :]
    forward, backward = inputs(q, k, v), inputs(q, k, v, right["out"], right["log_total"], dout)
    tracemalloc.start()
    found = (*lab.ring_forward(ring, *forward), *lab.ring_backward(ring, *backward))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    for name, x in zip(right, found, strict=True):
        if fault := _difference(name, x, right[name]):
            find("numbers", f"{fault}. {HINTS[name]}")
            break
    return peak


def try_ring_attention(lab: Any, find: Find) -> None:
    ring = MPI.COMM_WORLD
    peak = _attend(lab, ring, find)
    if ring.size == 1:
        return
    half: Any = ring.Split(ring.rank % 2)
    half.Set_name("half of the ring")
    peak_of_half = _attend(lab, half, find)
    keys_bytes = SAMPLES * HEADS * OWN_LENGTH * HEAD_DIM * 4
    if peak > peak_of_half + 2 * keys_bytes:
        growth = f"a rank takes {peak_of_half:,} bytes on a ring of {half.size}, and {peak:,} on one of {ring.size}"
        find("memory", f"{growth}. It is collecting the keys, as an all-gather does, and should pass them on")
