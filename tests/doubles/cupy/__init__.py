"""A strict stand-in for CuPy on NumPy's arithmetic. It refuses what CuPy refuses, and what CuPy gets wrong silently.

It offers only the names listed here, which a test holds against the real package.
"""

import numpy as _np

from cupy import cuda as cuda
from cupy._array import UFUNCS as _UFUNCS
from cupy._array import Ufunc as _Ufunc
from cupy._array import call as _call
from cupy._array import matmul as matmul
from cupy._array import ndarray as ndarray
from cupy._device import allocate as _allocate
from cupy._device import state as _state
from cupy._kernel import RawKernel as RawKernel

__version__ = "14.2.0+double"

# Each function with the keywords that CuPy's has.
_FUNCTIONS = {
    "arange": ("dtype",),
    "clip": ("out",),
    "concatenate": ("axis",),
    "copyto": ("where",),
    "dot": (),
    "einsum": (),
    "full": ("dtype",),
    "ones": ("dtype",),
    "put_along_axis": ("axis",),
    "repeat": ("axis",),
    "stack": ("axis",),
    "take_along_axis": ("axis",),
    "where": (),
    "zeros": ("dtype",),
    "zeros_like": (),
}


def _function(name, keywords):
    return lambda *arguments, **given: _call(getattr(_np, name), arguments, given, keywords)


globals().update({name: _function(name, keywords) for name, keywords in _FUNCTIONS.items()})
globals().update({name: _Ufunc(getattr(_np, name)) for name in _UFUNCS})


def empty(shape, dtype=float):
    """Filled with NaNs, as fresh device memory is anything but zeros."""
    array = _np.empty(shape, dtype)
    array.reshape(-1).view(_np.uint8)[:] = 0xFF
    return ndarray(_allocate(array))


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    _state.launches += 1
    return ndarray(_allocate(_np.array(a, dtype)))


def split(a, sections, axis=0):
    return [ndarray(view) for view in _np.split(a._array, sections, axis)]


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else _call(_np.ascontiguousarray, (a,), {}, ())


class _Pool:
    def total_bytes(self):
        return _state.allocated()


def get_default_memory_pool():
    return _Pool()
