"""Products through cuBLAS directly.

CuPy's own matmul cannot take stacks of bfloat16, widens stacks of float16, rounds a 16-bit product
before it can be accumulated, and cannot add to an existing array.
"""

import math

import cupy
import numpy as np
from cupy.cuda import cublas, runtime

from mpar.arrays import Array, widened

# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION. Without it, the parts of a long sum may be added in 16 bits.
FULL_PRECISION_REDUCTION = 16
DATA_TYPES = {"float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF", "float32": "CUDA_R_32F", "float64": "CUDA_R_64F"}


def _stored(x: Array) -> tuple[Array, int]:
    """A contiguous array that holds x or its transpose, and cuBLAS's flag for which."""
    if not x.flags.c_contiguous and x.strides[-2] < x.strides[-1]:
        return cupy.ascontiguousarray(x.swapaxes(-1, -2)), cublas.CUBLAS_OP_T
    return cupy.ascontiguousarray(x), cublas.CUBLAS_OP_N


def gemm(a: Array, b: Array, out: Array, accumulate: bool = False) -> Array:
    """out = a @ b, or out += a @ b, for matrices or equal stacks of them. The sums are wide."""
    (m, k), n, stack = a.shape[-2:], b.shape[-1], a.shape[:-2]
    if a.dtype != b.dtype or b.shape != (*stack, k, n) or out.shape != (*stack, m, n) or not out.flags.c_contiguous:
        raise ValueError(f"cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape} into {out.shape}")
    if not out.size or not k:
        if not accumulate:
            out.fill(0)
        return out
    (a, a_flag), (b, b_flag), wide = _stored(a), _stored(b), widened(a.dtype)
    alpha, beta = np.array(1, wide), np.array(accumulate, wide)  # on the host, and alive until the call returns
    compute = cublas.CUBLAS_COMPUTE_64F if wide == np.float64 else cublas.CUBLAS_COMPUTE_32F

    def matrix(x: Array) -> tuple[int, ...]:
        described = (x.data.ptr, getattr(runtime, DATA_TYPES[x.dtype.name]), x.shape[-1])
        return (*described, x.shape[-2] * x.shape[-1]) if stack else described

    handle = cupy.cuda.get_cublas_handle()
    cublas.setMathMode(handle, FULL_PRECISION_REDUCTION)  # each time, as the handle is CuPy's too

    # cuBLAS is column-major, so it sees the transposes of these arrays. Ask it for out^T = b^T a^T.
    head = (handle, b_flag, a_flag, n, m, k)
    body = (alpha.ctypes.data, *matrix(b), *matrix(a), beta.ctypes.data, *matrix(out))
    if stack:
        cublas.gemmStridedBatchedEx(*head, *body, math.prod(stack), compute, cublas.CUBLAS_GEMM_DEFAULT)
    else:
        cublas.gemmEx(*head, *body, compute, cublas.CUBLAS_GEMM_DEFAULT)
    return out
