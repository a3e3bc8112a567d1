"""Launching the kernels on a GPU, through NVRTC."""

from typing import Any

import cupy

from mpar.arrays import DType
from mpar.kernels.cublas import gemm
from mpar.kernels.gpu import GpuOps
from mpar.kernels.kernels import Launcher, gpu_source, kernels, nvrtc_options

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


def gpu_ops(dtype: DType, grad_dtype: DType) -> GpuOps:
    return GpuOps(dtype, cupy, GpuLauncher(dtype, grad_dtype), gemm)
