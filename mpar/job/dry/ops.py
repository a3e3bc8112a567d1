"""The ops that a job would use, made to work on dry arrays and to count their FLOPs."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from mpar.comm.group import Group
from mpar.job.dry.arrays import Memory
from mpar.job.job import Job
from mpar.kernels.cpu import CpuOps
from mpar.kernels.gpu import GpuOps
from mpar.kernels.kernels import Launcher
from mpar.ops import Ops
from mpar.ops.exact import ExactOps

# As MFU is usually reported: 2 for each multiply and add of the model's own products. Attention counts every key,
# masked or not, and nothing counts what an implementation repeats.
FLOPS: dict[str, Callable[..., int]] = {
    "matmul": lambda a, b, **_: 2 * a.size * b.shape[-1],
    "padded_matmul": lambda a, b: 2 * a.size * b.shape[-1],
    "product": lambda a, b: 2 * a.size * b.shape[-1],
    "add_weight_grad": lambda grad, a, *_, **__: 2 * grad.size * math.prod(a.shape[:-1]),
    "attend": lambda q, k, *_: 4 * q.size * k.shape[1],
    "attend_backward": lambda q, k, *_: 8 * q.size * k.shape[1],
}


class _NoLauncher(Launcher):
    def start(self, name: str, blocks: int, rows: int, width: int, arguments: tuple[Any, ...]) -> None:
        pass


class DryOps:
    """`ops` is of the class that the job would have, on a GPU or on a CPU that has a compiler."""

    def __init__(self, job: Job, on_gpu: bool, cp: Group | None = None) -> None:
        self.memory, self.flops, self._depth = Memory(), 0, 0
        self.ops = ops = self._choose(job, on_gpu, cp)
        ops.works_in_chunks = not on_gpu
        ops.partial_dtype = job.partial_dtype
        changes = {name: self._counting(getattr(ops, name), flops) for name, flops in FLOPS.items()}
        vars(ops).update(changes, runs=_largest_runs, on_host=lambda: copy.copy(ops))

    def _choose(self, job: Job, on_gpu: bool, cp: Group | None) -> Ops:
        launcher = _NoLauncher(job.dtype, job.grad_dtype)
        if job.options.exact:
            return ExactOps(job.global_batch, job.seq_len, self.memory, cp)
        if job.options.fused_kernels and on_gpu:
            return GpuOps(job.dtype, self.memory, launcher, lambda a, b, out, accumulate=False: out)
        if job.options.fused_kernels and job.dtype == np.float32:
            return CpuOps(self.memory, launcher)
        return Ops(job.dtype, self.memory)

    def _counting(self, method: Callable[..., Any], flops: Callable[..., int]) -> Callable[..., Any]:
        def counted(*arguments: Any, **keywords: Any) -> Any:
            if not self._depth:  # and so not a part of another op
                self.flops += flops(*arguments, **keywords)
            self._depth += 1
            try:
                return method(*arguments, **keywords)
            finally:
                self._depth -= 1

        return counted


def _largest_runs(length: int, step: int) -> Iterator[slice]:
    """The pieces of an op send nothing, so the last two stand for all. In attention they reach the most keys."""
    starts = islice(reversed(range(0, length, step)), 2)
    return (slice(start, min(start + step, length)) for start in sorted(starts))
