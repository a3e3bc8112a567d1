"""The fused ops on a CPU, for float32: the shared kernels, its own for attention, and products that accumulate."""

import ctypes
import hashlib
import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.launch import thread_count
from mpar.kernels.compiler import NoKernels, compiled_library
from mpar.kernels.kernels import Launcher, kernels
from mpar.kernels.shared import FusedOps
from mpar.ops.attention import Heads
from mpar.ops.random import Noise

FLOAT32 = np.dtype("float32")
SGEMM_NAMES = ("scipy_cblas_sgemm64_", "cblas_sgemm64_", "cblas_sgemm")
ROW_MAJOR, AS_STORED, TRANSPOSED = 101, 111, 112  # CBLAS
ELEMENTS_PER_THREAD = 2**15  # fewer are not worth waking one for


class CpuLauncher(Launcher):
    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(FLOAT32, FLOAT32)
        self.threads = thread_count()
        self._functions = {name: getattr(library, f"run_{name}") for name in kernels()}
        scalar = {"Int": ctypes.c_int64, "W": ctypes.c_float}
        for name, function in self._functions.items():
            types = [ctypes.c_void_p if pointer else scalar[kind] for kind, pointer in kernels()[name].parameters]
            function.argtypes, function.restype = [ctypes.c_int64, ctypes.c_int64, *types], None

    def start(self, name: str, blocks: int, width: int, arguments: tuple[Any, ...]) -> None:
        threads = max(1, min(self.threads, blocks, blocks * width // ELEMENTS_PER_THREAD))
        self._functions[name](blocks, threads, *(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments))


def find_sgemm() -> Any:
    """The product of the BLAS that NumPy loaded, or None. NumPy has no way to ask it to add to an array."""
    numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    sgemm = next((getattr(numpy, name) for name in SGEMM_NAMES if hasattr(numpy, name)), None)
    if sgemm:
        size, matrix = ctypes.c_int64, (ctypes.c_void_p, ctypes.c_int64)  # a 32-bit BLAS reads the lower halves
        sgemm.argtypes = [*[ctypes.c_int] * 3, size, size, size, ctypes.c_float, *matrix * 2, ctypes.c_float, *matrix]
        sgemm.restype = None
    return sgemm


class CpuOps(FusedOps):
    """Ranks with the same `build` compute the same bits, however many threads they have."""

    def __init__(self) -> None:
        if "OMP_WAIT_POLICY" not in os.environ:  # threads that spin for long would take the cores from the BLAS's
            os.environ.update(OMP_WAIT_POLICY="passive", GOMP_SPINCOUNT=os.environ.get("GOMP_SPINCOUNT", "5000"))
        try:
            path = compiled_library()
            library, self.build = ctypes.CDLL(str(path)), hashlib.sha256(path.read_bytes()).hexdigest()
        except OSError as error:
            raise NoKernels(f"the fused ones could not be loaded: {error}") from None
        super().__init__(FLOAT32, np, CpuLauncher(library))
        self.launch("attention_lanes", 1, 1, lanes := np.zeros(1, np.int64))
        self.lanes = int(lanes[0])
        self._sgemm = find_sgemm()

    def add_weight_grad(self, grad: Array, a: Array, b: Array, lengths: Sequence[int] | None = None) -> None:
        a, b, (m, n) = self._rows(a), self._rows(b), grad.shape
        if not (self._sgemm and grad.flags.c_contiguous and a.size and b.size):
            return super().add_weight_grad(grad, a, b)
        if a.shape != (len(b), m) or b.shape[1] != n or not a.dtype == b.dtype == grad.dtype == FLOAT32:
            raise ValueError(f"{a.dtype}{a.shape} and {b.dtype}{b.shape} give no {grad.dtype}{grad.shape} gradient")
        operands = (1, a.ctypes.data, m, b.ctypes.data, n, 1, grad.ctypes.data, n)
        self._sgemm(ROW_MAJOR, TRANSPOSED, AS_STORED, m, n, len(a), *operands)

    def attention(self, qkv: Array, heads: Heads, scale: float, noise: Noise | None) -> tuple[Array, Any]:
        if noise:  # the kernel has no dropout
            return super().attention(qkv, heads, scale, noise)
        batch, length, _ = qkv.shape
        tiles = -(-length // self.lanes)
        weights = np.empty((batch * heads.kv, heads.group * tiles * (tiles + 1) // 2 * self.lanes**2), FLOAT32)
        out = np.empty((batch, length, heads.kv * heads.group * heads.dim), FLOAT32)
        self.launch("attend", *weights.shape, qkv, out, weights, weights.shape[1], length, *heads, scale)
        return out, (qkv, weights)

    def attention_backward(self, saved: Any, dout: Array, heads: Heads, scale: float, noise: Noise | None) -> Array:
        if noise:
            return super().attention_backward(saved, dout, heads, scale, noise)
        qkv, weights = saved
        arrays = (qkv, weights, self._rows(dout), dqkv := np.empty_like(qkv))
        self.launch("attend_backward", *weights.shape, *arrays, weights.shape[1], qkv.shape[1], *heads, scale)
        return dqkv
