"""A column-major cuBLAS that takes pointers, and checks types and leading dimensions as the real one does."""

import ctypes

import ml_dtypes
import numpy as np

from cupy._device import state

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70
CUBLAS_GEMM_DEFAULT = -1
_TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
# (compute, A and B, C)
_SUPPORTED = {(68, 0, 0), (68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (70, 1, 1)}


_settings = {"math mode": 0}


def setMathMode(handle, mode):
    _settings["math mode"] = mode


def _matrices(pointer, code, rows, columns, ld, stride, count, write=False):
    assert ld >= max(rows, 1), "CUBLAS_STATUS_INVALID_VALUE: leading dimension"
    flat = state.memory(pointer, (count - 1) * stride + (columns - 1) * ld + rows, _TYPES[code])
    state.touch(pointer, pointer + flat.nbytes, write)
    bits = flat.view(f"u{flat.itemsize}")
    strides = tuple(step * flat.itemsize for step in (stride, 1, ld))
    return np.lib.stride_tricks.as_strided(bits, (count, rows, columns), strides).view(flat.dtype)


def gemmStridedBatchedEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    strideA,
    B,
    Btype,
    ldb,
    strideB,
    beta,
    C,
    Ctype,
    ldc,
    strideC,
    batchCount,
    computeType,
    algo,
):
    assert all(type(value) is int for value in locals().values()), "an integer is required"
    assert Atype == Btype and (computeType, Atype, Ctype) in _SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"
    wide, scalar = (np.float64, ctypes.c_double) if computeType == CUBLAS_COMPUTE_64F else (np.float32, ctypes.c_float)
    a = _matrices(A, Atype, *((k, m) if transa else (m, k)), lda, strideA, batchCount).astype(wide)
    b = _matrices(B, Btype, *((n, k) if transb else (k, n)), ldb, strideB, batchCount).astype(wide)
    c = _matrices(C, Ctype, m, n, ldc, strideC, batchCount, write=True)
    operands = ((A, lda, Atype), (B, ldb, Btype), (C, ldc, Ctype))
    state.launches += 1
    state.unaligned += any(at % 16 or ld * np.dtype(_TYPES[code]).itemsize % 16 for at, ld, code in operands)
    a, b = a.mT if transa else a, b.mT if transb else b
    if k >= 1024 and not _settings["math mode"] & 16:  # a long sum is split, and its parts are kept in C's type
        parts = [a[..., start : start + 512] @ b[:, start : start + 512] for start in range(0, k, 512)]
        product = sum(part.astype(c.dtype).astype(wide) for part in parts)
    else:
        product = a @ b
    result = scalar.from_address(alpha).value * product
    keep = scalar.from_address(beta).value
    c[...] = result + keep * c.astype(wide) if keep else result


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, computeType, algo
):
    matrices = (A, Atype, lda, 0, B, Btype, ldb, 0, beta, C, Ctype, ldc, 0)
    gemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *matrices, 1, computeType, algo)
