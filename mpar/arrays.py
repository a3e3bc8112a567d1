"""What NumPy and CuPy arrays have in common, and the way from one to the other."""

import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # numpy.ndarray or cupy.ndarray
DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)  # from here on, np.dtype("bfloat16") works too
SIGNIFICANT_BITS = {"float64": 53, "float32": 24, "bfloat16": 8, "float16": 11}


def module_of(x: Array) -> Any:
    """numpy or cupy. CuPy is never imported here: whoever made the array has done that."""
    return np if isinstance(x, np.ndarray | np.generic) else sys.modules["cupy"]


def to_host(x: Array) -> Array:
    return x if module_of(x) is np else x.get()


def assign(target: Array, source: Array) -> None:
    """target[...] = source, between host and device in either direction."""
    xp = module_of(target)
    target[...] = to_host(source) if xp is np else xp.asarray(source)


def is_half(dtype: DType) -> bool:
    return dtype in (BFLOAT16, np.dtype("float16"))


def widened(dtype: DType) -> DType:
    """The type in which values of `dtype` are summed."""
    return np.dtype("float32") if is_half(dtype) else dtype


def raw_bytes(x: Array) -> Array:
    """A host array's bytes in C order. Unlike memoryview, this takes bfloat16."""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)
