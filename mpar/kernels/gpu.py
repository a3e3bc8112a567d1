"""The fused ops on a GPU: the shared kernels through NVRTC, and every product through cuBLAS."""

from collections.abc import Sequence
from typing import Any

import cupy

from mpar.arrays import Array, DType
from mpar.comm.group import Group
from mpar.kernels.cublas import gemm
from mpar.kernels.kernels import Launcher, gpu_source, kernels, nvrtc_options
from mpar.kernels.shared import FusedOps
from mpar.ops.primitives import rows_of

MAX_THREADS = 256


class GpuLauncher(Launcher):
    def __init__(self, dtype: DType, grad_dtype: DType) -> None:
        super().__init__(dtype, grad_dtype)
        self._options = nvrtc_options(dtype, grad_dtype)
        self._compiled: dict[str, Any] = {}

    def start(self, name: str, blocks: int, width: int, arguments: tuple[Any, ...]) -> None:
        kernel = kernels()[name]
        if name not in self._compiled:
            self._compiled[name] = cupy.RawKernel(gpu_source(kernel.file), name, options=self._options)
        pairs = zip(kernel.parameters, arguments, strict=True)
        typed = tuple(value if is_pointer else self.types[kind].type(value) for (kind, is_pointer), value in pairs)
        self._compiled[name]((blocks,), (min(MAX_THREADS, -(-max(width, 1) // 32) * 32),), typed)


class GpuOps(FusedOps):
    query_tile = 256

    def __init__(self, dtype: DType, grad_dtype: DType) -> None:
        super().__init__(dtype, cupy, GpuLauncher(dtype, grad_dtype))

    def product(self, a: Array, b: Array) -> Array:
        return gemm(a, b, cupy.empty((*a.shape[:-1], b.shape[-1]), self.wide_dtype))

    def matmul(self, a: Array, b: Array, *, split: Group | None = None, length: int | None = None) -> Array:
        out = cupy.empty((*a.shape[:-1], b.shape[-1]), self.wide_dtype if split and split.size > 1 else self.dtype)
        gemm(rows_of(a), b, rows_of(out))
        return out

    def add_weight_grad(self, grad: Array, a: Array, b: Array, lengths: Sequence[int] | None = None) -> None:
        gemm(rows_of(a).T, rows_of(b), grad, accumulate=True)

    def add_token_sum(self, grad: Array, x: Array, times: Array = None) -> None:
        if times is not None:
            return super().add_token_sum(grad, x, times)
        rows = rows_of(x)
        gemm(cupy.ones((1, len(rows)), self.dtype), rows, grad.reshape(1, grad.size), accumulate=True)
