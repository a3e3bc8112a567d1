"""Launching the kernels on a GPU, through NVRTC."""

import math
from typing import Any

import cupy
import numpy as np

from mpar.arrays import DType
from mpar.kernels.cublas import gemm
from mpar.kernels.cudnn import Cudnn, Declined
from mpar.kernels.cudnn_ops import CudnnOps
from mpar.kernels.gpu import GpuOps
from mpar.kernels.kernels import PACK_BYTES, Launcher, gpu_source, kernels, nvrtc_options

WARP = 32
LONG_ROW = 2**14  # elements. Fewer blocks then run at once, so that their rows fit in the cache together.
NULL = np.uintp(0)


class GpuLauncher(Launcher):
    def __init__(self, dtype: DType, grad_dtype: DType) -> None:
        super().__init__(dtype, grad_dtype)
        self._options = nvrtc_options(dtype, grad_dtype)
        self._compiled: dict[str, Any] = {}

    def start(self, name: str, blocks: int, rows: int, width: int, arguments: tuple[Any, ...]) -> None:
        kernel = kernels()[name]
        if name not in self._compiled:
            self._compiled[name] = cupy.RawKernel(gpu_source(kernel.file), name, options=self._options)
        typed = []
        for (kind, is_pointer), value in zip(kernel.parameters, arguments, strict=True):
            if is_pointer:
                typed.append(NULL if value is None else value)
            else:
                typed.append(self.types[kind].type(value))
        self._compiled[name]((blocks,), (self._threads(width),), tuple(typed))

    def _threads(self, width: int) -> int:
        """Whole warps, with a thread for each 16 bytes of the row, up to a limit."""
        warps = math.ceil(max(width, 1) * self.types["T"].itemsize / PACK_BYTES / WARP)
        return min(warps * WARP, 1024 if width > LONG_ROW else 256)


def gpu_ops(dtype: DType, grad_dtype: DType) -> GpuOps:
    """With cuDNN's attention; or else with mpar's own, and a description that says why."""
    parts = (dtype, cupy, GpuLauncher(dtype, grad_dtype), gemm)
    try:
        return CudnnOps(*parts, Cudnn(dtype))
    except Declined as reason:
        ops = GpuOps(*parts)
        ops.description += f", with mpar's own attention ({reason})"
        return ops
