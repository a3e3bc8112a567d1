"""The two algorithms that go round a ring. The ring is the grid's group of replicas."""

from typing import Any

import numpy as np

from mpar.learn.course.bench import Bench, normal, with_peak

SHAPE = (2, 3, 8, 256)  # [samples, heads, seq/cp, head_dim]. The keys are much larger than the scores.


def all_reduce(bench: Bench, length: int) -> None:
    ring, x = bench.grid.dp, normal(bench.own, length)
    bench.call(bench.course.ring_all_reduce, "all_reduce", ring, x)
    bench.see("x", x)
    if len(set(ring.allgather(x.tobytes()))) > 1:
        bench.find("numbers", "the ranks' sums do not have the same bits")


def attention(bench: Bench, score: int, ring: Any = None) -> Any:
    """Returns the peaks of memory in forward and in backward."""
    lab, ring = bench.course.ring_attention, ring or bench.grid.dp
    q, k, v, dout = inputs = np.round(4 * normal(bench.own, 4, *SHAPE)) / 4  # so the scores are exact
    if score:  # for an even query, the first rank's keys score far above the others'. For an odd one, far below.
        bench.tolerance = 1e-3
        q[..., 0] = 16 * score * (-1) ** np.arange(8)
        k[..., 0] = -1 if ring.rank else 1
    results, forward_peak = with_peak(bench.call, lab, "ring_forward", ring, q, k, v)
    gradients, backward_peak = with_peak(bench.call, lab, "ring_backward", ring, q, k, v, *results, dout)
    names = ["[q, k, v, dout], which must not change,", "out", "log_total", "dq", "dk", "dv"]
    for name, x in zip(names, [inputs, *results, *gradients], strict=True):
        bench.see(name, x)
    return np.array([forward_peak, backward_peak])


def longer_ring(bench: Bench) -> None:
    ring = bench.grid.dp
    if ring.size == 6:
        growth = max(attention(bench, 0) - attention(bench, 0, ring.Split(ring.rank % 2)))
        if growth > 2 * 4 * np.prod(SHAPE):  # the bytes of k and v
            bench.find("memory", f"a rank takes {growth:,} bytes more on a ring of 6 than on a ring of 3")
