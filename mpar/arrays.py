"""What NumPy and CuPy arrays have in common, and the way from one to the other."""

import importlib
import sys
import warnings
from typing import Any, TypeAlias

import numpy as np
import xxhash

from mpar.errors import UsageError

Array: TypeAlias = Any  # numpy.ndarray or cupy.ndarray
DType: TypeAlias = np.dtype[Any]

SIGNIFICANT_BITS = {"float64": 53, "float32": 24, "bfloat16": 8, "float16": 11}


def dtype_named(name: str | DType) -> DType:
    """np.dtype, for bfloat16 and the 8-bit floats too. Their package is slow to import, so it waits until needed."""
    if isinstance(name, str) and name.startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def module_of(x: Array) -> Any:
    """numpy or cupy. CuPy is never imported here: whoever made the array has done that."""
    if isinstance(x, np.ndarray | np.generic):
        return np
    return getattr(x, "namespace", None) or sys.modules["cupy"]  # a dry run's arrays name their own


def to_host(x: Array) -> Array:
    return x if module_of(x) is np else x.get()


def contiguous(x: Array) -> Array:
    """x itself, or a copy if it is strided."""
    return x if x.flags.c_contiguous else module_of(x).ascontiguousarray(x)


def assign(target: Array, source: Array) -> None:
    """target[...] = source, between host and device in either direction."""
    xp = module_of(target)
    target[...] = to_host(source) if xp is np else xp.asarray(source)


def cast(x: Array, dtype: DType, name: str) -> Array:
    """x in another type. A float may be rounded to a float; any other change of a value is refused."""
    if x.dtype == dtype:
        return x
    values = np.asarray(to_host(x))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns of some of what is checked below
        result = values.astype(dtype)
        if values.dtype.kind in "biu" or dtype.kind in "biu":
            lost = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
        else:
            lost = np.isfinite(values) & ~np.isfinite(result)
        if values.dtype.kind == "c" and dtype.kind != "c":
            lost |= values.imag != 0
    if lost.any():
        raise UsageError(f"{name} has the {values.dtype.name} value {values[lost][0]}, which {dtype.name} cannot hold")
    return result


def is_finite(x: Array) -> bool:
    xp = module_of(x)
    return not xp.logical_not(xp.isfinite(x)).any()


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def widened(dtype: DType) -> DType:
    """The type in which values of `dtype` are summed."""
    return np.dtype("float32") if is_half(dtype) else dtype


def raw_bytes(x: Array) -> Array:
    """A host array's bytes in C order. Unlike memoryview, this takes bfloat16."""
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def checksum(x: Array) -> str:
    return xxhash.xxh3_64_hexdigest(raw_bytes(x))
