"""out = a @ b, or out += a @ b, for float32 matrices on a CPU. NumPy has no way to add a product to an array.

With AVX-512, the kernel of source/product.cpp is faster than the BLAS that comes with NumPy. Elsewhere that BLAS is.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from threadpoolctl import threadpool_info

from mpar.arrays import Array
from mpar.kernels.kernels import Launcher, Strided

Gemm = Callable[[Array, Array, Array, bool], None]  # a, b, a contiguous out, and whether to add to it

SGEMM_NAMES = ("scipy_cblas_sgemm64_", "cblas_sgemm64_", "cblas_sgemm")
ROW_MAJOR, AS_STORED, TRANSPOSED = 101, 111, 112  # CBLAS
WORK_PER_PART = 2**22  # multiplications. Fewer are not worth waking a thread for.


def as_lines(x: Array) -> tuple[Array, tuple[int, ...]]:
    """x [..., lines, inner], or a copy, and its steps in elements. Of the last two, one must be 1."""
    steps = tuple(stride // x.itemsize for stride in x.strides)
    if 1 in steps[-2:] and not any(stride % x.itemsize for stride in x.strides):
        return x, steps
    return as_lines(x.copy())


def parts_of(m: int, n: int, inner: int, threads: int) -> tuple[int, int]:
    """How many ways to cut the rows and the columns of an [m, n] result. Square parts copy the least."""
    count = max(1, min(threads, m * n * inner // WORK_PER_PART))
    cuts = [(down, count // down) for down in range(1, count + 1) if count % down == 0]
    return min(cuts, key=lambda cut: m / cut[0] + n / cut[1])


def kernel_gemm(launch: Launcher, threads: int, a: Array, b: Array, out: Array, accumulate: bool) -> None:
    (m, n), inner = out.shape, len(b)
    a, a_steps = as_lines(a)
    b, b_steps = as_lines(b.T)
    down, across = parts_of(m, n, inner, threads)
    sizes = (m, n, inner, *a_steps, *b_steps, down, across, accumulate)
    launch("product", down * across, m * n * inner, Strided(a), Strided(b), out, *sizes)


def blas_gemm() -> Gemm | None:
    """That of the BLAS which NumPy loaded, if it can be found."""
    paths = sorted(pool["filepath"] for pool in threadpool_info() if pool["user_api"] == "blas")
    libraries = [ctypes.CDLL(path) for path in paths]
    sgemm = next((getattr(blas, name) for name in SGEMM_NAMES for blas in libraries if hasattr(blas, name)), None)
    if not sgemm:
        return None
    size, matrix = ctypes.c_int64, (ctypes.c_void_p, ctypes.c_int64)  # a 32-bit BLAS reads the lower halves
    sgemm.argtypes = [*[ctypes.c_int] * 3, size, size, size, ctypes.c_float, *matrix * 2, ctypes.c_float, *matrix]
    sgemm.restype = None
    return partial(_call_sgemm, sgemm)


def _call_sgemm(sgemm: Any, a: Array, b: Array, out: Array, accumulate: bool) -> None:
    (m, n), inner = out.shape, len(b)
    a, a_flag = _stored(a)
    b, b_flag = _stored(b)
    operands = (1, a.ctypes.data, a.shape[1], b.ctypes.data, b.shape[1], accumulate, out.ctypes.data, n)
    sgemm(ROW_MAJOR, a_flag, b_flag, m, n, inner, *operands)


def _stored(x: Array) -> tuple[Array, int]:
    """A contiguous array that holds x or its transpose, and the BLAS's flag for which."""
    if x.flags.f_contiguous:
        return x.T, TRANSPOSED
    return x if x.flags.c_contiguous else x.copy(), AS_STORED
