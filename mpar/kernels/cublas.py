"""Products through cuBLAS directly.

CuPy's own matmul cannot take stacks of bfloat16, widens stacks of float16, rounds a 16-bit product
before it can be accumulated, and cannot add to an existing array.
"""

import math

import cupy
import numpy as np
from cupy.cuda import cublas, runtime

from mpar.arrays import Array, widened
from mpar.kernels.kernels import PACK_BYTES, aligned, row_step

# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION. Without it, the parts of a long sum may be added in 16 bits.
FULL_PRECISION_REDUCTION = 16
DATA_TYPES = {"float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF", "float32": "CUDA_R_32F", "float64": "CUDA_R_64F"}


def gemm(a: Array, b: Array, out: Array, accumulate: bool = False) -> Array:
    """out = a @ b, or out += a @ b, for matrices or equal stacks of them. The sums are wide.

    The fast kernels need rows that both start and end on 16-byte boundaries. Padded logits start on them. So their
    last few columns make a small product of their own, and the bulk is aligned whatever the vocabulary.
    """
    (m, k), n, stack = a.shape[-2:], b.shape[-1], a.shape[:-2]
    if a.dtype != b.dtype or b.shape != (*stack, k, n) or out.shape != (*stack, m, n) or not _is_stored(out):
        raise ValueError(f"cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape} into {out.shape}")
    if not out.size or not k:
        if not accumulate:
            out.fill(0)
    elif bulk := _bulk_of(out):  # the logits
        _multiply(a, b[:, :bulk], out[:, :bulk], accumulate)
        _multiply(a, b[:, bulk:], out[:, bulk:], accumulate)
    elif bulk := _bulk_of(a):  # the gradient of the head's input. The small part goes first, as `out` rounds it.
        _multiply(a[:, bulk:], b[bulk:], out, accumulate)
        _multiply(a[:, :bulk], b[:bulk], out, accumulate=True)
    elif bulk := _bulk_of(a.T):  # the gradient of its weight
        _multiply(a[:bulk], b, out[:bulk], accumulate)
        _multiply(a[bulk:], b, out[bulk:], accumulate)
    else:
        _multiply(a, b, out, accumulate)
    return out


def _bulk_of(x: Array) -> int:
    """For a matrix with padded rows, how many of its columns make whole packs. For any other, 0."""
    width = x.shape[-1]
    if x.ndim > 2 or row_step(x) == width or row_step(x) != aligned(width, x.dtype):
        return 0
    return int(width - width % (PACK_BYTES // x.itemsize))


def _is_stored(x: Array) -> bool:
    """As cuBLAS can take it: a matrix by rows, perhaps padded, or a contiguous stack."""
    return row_step(x) is not None if x.ndim == 2 else bool(x.flags.c_contiguous)


def _stored(x: Array) -> tuple[Array, int]:
    """Such an array that holds x or its transpose, and cuBLAS's flag for which."""
    flag = cublas.CUBLAS_OP_N
    if x.strides[-2] < x.strides[-1]:
        x, flag = x.swapaxes(-1, -2), cublas.CUBLAS_OP_T
    return x if _is_stored(x) else cupy.ascontiguousarray(x), flag


def _described(x: Array) -> tuple[int, ...]:
    """Its address, type and leading dimension; and for a stack, the elements from one matrix to the next."""
    address, kind = x.data.ptr, getattr(runtime, DATA_TYPES[x.dtype.name])
    rows, width = x.shape[-2:]
    if x.ndim > 2:
        return address, kind, width, rows * width
    return address, kind, x.strides[0] // x.itemsize if rows > 1 else aligned(width, x.dtype)


def _multiply(a: Array, b: Array, out: Array, accumulate: bool) -> None:
    (m, k), n, stack = a.shape[-2:], b.shape[-1], a.shape[:-2]
    a, a_flag = _stored(a)
    b, b_flag = _stored(b)
    wide = widened(a.dtype)
    alpha, beta = np.array(1, wide), np.array(accumulate, wide)  # on the host, and alive until the call returns
    compute = cublas.CUBLAS_COMPUTE_64F if wide == np.float64 else cublas.CUBLAS_COMPUTE_32F

    handle = cupy.cuda.get_cublas_handle()
    cublas.setMathMode(handle, FULL_PRECISION_REDUCTION)  # each time, as the handle is CuPy's too

    # cuBLAS is column-major, so it sees the transposes of these arrays. Ask it for out^T = b^T a^T.
    head = (handle, b_flag, a_flag, n, m, k)
    body = (alpha.ctypes.data, *_described(b), *_described(a), beta.ctypes.data, *_described(out))
    if stack:
        cublas.gemmStridedBatchedEx(*head, *body, math.prod(stack), compute, cublas.CUBLAS_GEMM_DEFAULT)
    else:
        cublas.gemmEx(*head, *body, compute, cublas.CUBLAS_GEMM_DEFAULT)
