"""The fused ops on a CPU, for float32: the shared kernels, its own for attention, and products that accumulate."""

import ctypes
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from mpar.arrays import Array
from mpar.comm.launch import thread_count
from mpar.kernels.compiler import NoKernels, compiled_library, cpu_kernels
from mpar.kernels.kernels import Launcher, Strided, kernels
from mpar.kernels.shared import FusedOps
from mpar.ops.attention import Heads, Softmax
from mpar.ops.mask import Mask
from mpar.ops.random import Noise

FLOAT32 = np.dtype("float32")
SGEMM_NAMES = ("scipy_cblas_sgemm64_", "cblas_sgemm64_", "cblas_sgemm")
ROW_MAJOR, AS_STORED, TRANSPOSED = 101, 111, 112  # CBLAS
ELEMENTS_PER_THREAD = 2**15  # fewer are not worth waking one for


class CpuLauncher(Launcher):
    def __init__(self, library: ctypes.CDLL, exact: bool) -> None:
        super().__init__(FLOAT32, FLOAT32)
        self.threads = thread_count()
        self._functions = {name: getattr(library, f"run_{name}") for name in cpu_kernels(exact)}
        scalar = {"Int": ctypes.c_int64, "Bits": ctypes.c_uint64, "W": ctypes.c_float, "double": ctypes.c_double}
        for name, function in self._functions.items():
            types = [ctypes.c_void_p if pointer else scalar[kind] for kind, pointer in kernels()[name].parameters]
            function.argtypes, function.restype = [ctypes.c_int64, ctypes.c_int64, *types], None

    def start(self, name: str, blocks: int, rows: int, width: int, arguments: tuple[Any, ...]) -> None:
        threads = max(1, min(self.threads, blocks, blocks * rows * width // ELEMENTS_PER_THREAD))
        plain = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments]
        self._functions[name](blocks, threads, *plain)


def find_sgemm() -> Any:
    """The product of the BLAS that NumPy loaded, or None. NumPy has no way to ask it to add to an array."""
    paths = sorted(pool["filepath"] for pool in threadpool_info() if pool["user_api"] == "blas")
    libraries = [ctypes.CDLL(path) for path in paths]
    sgemm = next((getattr(blas, name) for name in SGEMM_NAMES for blas in libraries if hasattr(blas, name)), None)
    if sgemm:
        size, matrix = ctypes.c_int64, (ctypes.c_void_p, ctypes.c_int64)  # a 32-bit BLAS reads the lower halves
        sgemm.argtypes = [*[ctypes.c_int] * 3, size, size, size, ctypes.c_float, *matrix * 2, ctypes.c_float, *matrix]
        sgemm.restype = None
    return sgemm


def cpu_launcher(exact: bool = False) -> tuple[CpuLauncher, str]:
    """And the name of its build. Ranks with one build compute the same bits, on any number of threads."""
    if "OMP_WAIT_POLICY" not in os.environ:  # threads that spin for long would take the cores from the BLAS's
        os.environ.update(OMP_WAIT_POLICY="passive", GOMP_SPINCOUNT=os.environ.get("GOMP_SPINCOUNT", "5000"))
    try:
        path = compiled_library(exact)
        library, build = ctypes.CDLL(str(path)), hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise NoKernels(f"the fused ones could not be loaded: {error}") from None
    return CpuLauncher(library, exact), build


def cpu_ops() -> tuple["CpuOps", str]:
    launcher, build = cpu_launcher()
    return CpuOps(np, launcher, find_sgemm()), build


class CpuOps(FusedOps):
    def __init__(self, xp: Any, launch: Launcher, sgemm: Any = None) -> None:
        super().__init__(FLOAT32, xp, launch)
        self._sgemm = sgemm

    def add_weight_grad(self, grad: Array, a: Array, b: Array, lengths: Sequence[int] | None = None) -> None:
        a, b, (m, n) = self._rows(a), self._rows(b), grad.shape
        if not (self._sgemm and grad.flags.c_contiguous and a.size and b.size):
            return super().add_weight_grad(grad, a, b)
        if a.shape != (len(b), m) or b.shape[1] != n or not a.dtype == b.dtype == grad.dtype == FLOAT32:
            raise ValueError(f"{a.dtype}{a.shape} and {b.dtype}{b.shape} give no {grad.dtype}{grad.shape} gradient")
        operands = (1, a.ctypes.data, m, b.ctypes.data, n, 1, grad.ctypes.data, n)
        self._sgemm(ROW_MAJOR, TRANSPOSED, AS_STORED, m, n, len(a), *operands)

    def attend(
        self, q: Array, k: Array, v: Array, heads: Heads, mask: Mask, scale: float, noise: Noise | None
    ) -> tuple[Array, Softmax]:
        steps = _token_steps([q], [k, v])
        if not steps:
            return super().attend(q, k, v, heads, mask, scale, noise)
        out, softmax = self.xp.empty(q.shape, FLOAT32), self.empty_softmax(q, heads)
        self._launch_attention("attend", (q, k, v), heads, mask, noise, steps, scale, out, *softmax)
        return out, softmax

    def attend_backward(
        self,
        q: Array,
        k: Array,
        v: Array,
        heads: Heads,
        mask: Mask,
        scale: float,
        noise: Noise | None,
        out: Array,
        softmax: Softmax,
        dout: Array,
        grads: tuple[Array, Array, Array],
    ) -> None:
        steps = _token_steps([q, grads[0]], [k, v, *grads[1:]])
        if not steps:
            return super().attend_backward(q, k, v, heads, mask, scale, noise, out, softmax, dout, grads)
        arrays = (self._rows(out), *softmax, self._rows(dout), *map(Strided, grads))
        self._launch_attention("attend_backward", (q, k, v), heads, mask, noise, steps, scale, *arrays)

    def _launch_attention(
        self,
        name: str,
        qkv: Sequence[Array],
        heads: Heads,
        mask: Mask,
        noise: Noise | None,
        steps: Sequence[int],
        scale: float,
        *rest: Any,
    ) -> None:
        (batch, queries, _), keys = qkv[0].shape, qkv[1].shape[1]
        if mask.first.shape != (batch, queries) or len(mask.key_positions) != keys:
            raise ValueError(f"the mask is not one for {batch} sequences of {queries} queries and {keys} keys")
        sizes = (queries, steps[0], keys, steps[1], *heads)
        work = heads.group * queries * keys // 2
        seeds, *dropout = self._dropout_arguments(noise, batch * heads.kv * heads.group * queries)
        inputs = (*map(Strided, qkv), mask.first, mask.stop, mask.key_positions, seeds)
        self.launch(name, batch * heads.kv, work, *inputs, *rest, *sizes, scale, *dropout)


def _token_steps(*alike: Sequence[Array]) -> list[int]:
    """For each list of [batch, tokens, n] arrays, the elements from one token to the next.

    Empty unless the kernel can take them: each list must be columns of contiguous arrays of one width.
    """
    steps = []
    for arrays in alike:
        step = max(arrays[0].strides[1], arrays[0].strides[0] // max(arrays[0].shape[1], 1))
        for x in arrays:
            needed = (x.shape[1] * step, step, x.itemsize)
            if any(n > 1 and stride != want for n, stride, want in zip(x.shape, x.strides, needed, strict=True)):
                return []
        steps.append(step // FLOAT32.itemsize)
    return steps
