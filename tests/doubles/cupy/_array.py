import operator
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

from cupy._device import allocate, state

UFUNCS = (
    "add",
    "divide",
    "exp",
    "frexp",
    "isfinite",
    "log",
    "logical_not",
    "maximum",
    "multiply",
    "rint",
    "sign",
    "sqrt",
    "subtract",
)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def unwrap(value, write=False):
    if isinstance(value, ndarray):
        state.touch(*(byte_bounds(value._array) if state.in_use else (0, 0)), write)
        return value._array
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, list | tuple) and any(isinstance(item, ndarray | np.ndarray) for item in value):
        return type(value)(unwrap(item) for item in value)
    return value


def wrap(value):
    if isinstance(value, tuple):
        return tuple(map(wrap, value))
    return ndarray(allocate(np.asarray(value))) if isinstance(value, np.ndarray | np.generic) else value


def call(function, arguments, given, keywords):
    if unknown := set(given) - set(keywords):
        raise TypeError(f"{function.__name__}() got an unexpected keyword argument {unknown.pop()!r}")
    out = given.get("out")
    state.launches += 1
    result = function(*map(unwrap, arguments), **{key: unwrap(value, key == "out") for key, value in given.items()})
    return wrap(result) if out is None else out


class Ufunc:
    def __init__(self, ufunc):
        self.ufunc = ufunc

    def __call__(self, *arguments, **given):
        if any(isinstance(argument, list | tuple) for argument in arguments):
            raise TypeError("Unsupported type <class 'list'>")
        return call(self.ufunc, arguments, given, ("out", "dtype"))

    def at(self, a, indices, b):
        raise TypeError("cupy.add.at uses atomics, so its result changes from run to run")


def matmul(a, b, out=None):
    if max(a.ndim, b.ndim) > 2 and BFLOAT16 in (a.dtype, b.dtype):
        raise TypeError("data type 'E' not understood")
    result = call(np.matmul, (a, b), {} if out is None else {"out": out}, ("out",))
    return result.astype(BFLOAT16) if a.dtype == b.dtype == BFLOAT16 else result


def _index(array, index, assigning=False):
    """CuPy wraps an index that is out of range, and assigns through repeated ones in any order. Here both raise."""
    items = tuple(
        unwrap(item) if isinstance(item, ndarray) else item for item in (index if type(index) is tuple else (index,))
    )
    picks = [item for item in items if isinstance(item, np.ndarray) and item.dtype.kind in "iu"]
    assert all((pick >= 0).all() for pick in picks), "a negative index array"
    if assigning and picks:
        cells = np.stack([pick.ravel() for pick in np.broadcast_arrays(*picks)], axis=1)
        assert len(np.unique(cells, axis=0)) == len(cells), "assignment through repeated indices is undefined"
    return items


class ndarray:
    __slots__ = ("_array",)
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, array):
        self._array = array

    shape = property(lambda self: self._array.shape)
    strides = property(lambda self: self._array.strides)
    ndim = property(lambda self: self._array.ndim)
    size = property(lambda self: self._array.size)
    nbytes = property(lambda self: self._array.nbytes)
    itemsize = property(lambda self: self._array.itemsize)
    dtype = property(lambda self: self._array.dtype)
    T = property(lambda self: ndarray(self._array.T))
    mT = property(lambda self: ndarray(self._array.mT))
    data = property(lambda self: SimpleNamespace(ptr=self._array.ctypes.data))
    flags = property(lambda self: SimpleNamespace(c_contiguous=self._array.flags.c_contiguous))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def get(self):
        state.synchronise()
        state.launches += 1
        return unwrap(self).copy(order="C")

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __getitem__(self, index):
        picked = self._array[_index(self, index)]
        state.launches += bool(picked.size) and not np.may_share_memory(picked, self._array)
        return wrap(picked)

    def __setitem__(self, index, value):
        index = _index(self, index, assigning=True)
        if state.in_use:
            unwrap(ndarray(np.asarray(self._array[index])), write=True)
        state.work += 1
        state.launches += 1
        self._array[index] = unwrap(value)

    def fill(self, value):
        state.launches += 1
        unwrap(self, write=True).fill(value)

    def astype(self, dtype, copy=True):
        return self if not copy and self.dtype == dtype else call(np.ndarray.astype, (self, dtype), {}, ())

    def copy(self):
        return call(np.ndarray.copy, (self,), {}, ())

    def __matmul__(self, other):
        return matmul(self, other)

    def __neg__(self):
        return call(np.negative, (self,), {}, ())

    def __abs__(self):
        return call(np.abs, (self,), {}, ())


def _view(name):
    return lambda self, *arguments: wrap(getattr(self._array, name)(*arguments))


def _reduction(name):
    def reduce(self, **given):
        wide = self.astype(np.float32) if self.dtype == BFLOAT16 else self  # CuPy accumulates in float
        result = call(getattr(np, name), (wide,), given, ("axis", "keepdims", "dtype"))
        return (
            result.astype(BFLOAT16)
            if self.dtype == BFLOAT16 and name not in ("all", "any") and "dtype" not in given
            else result
        )

    return reduce


def _operator(function, reflected=False, in_place=False):
    def apply(self, other):
        if isinstance(other, list | tuple):
            raise TypeError("Unsupported type <class 'list'>")
        mine, theirs = unwrap(self, write=in_place), unwrap(other)
        state.launches += 1
        result = function(theirs, mine) if reflected else function(mine, theirs)
        return self if in_place else wrap(result)

    return apply


for _name in ("reshape", "transpose", "swapaxes", "ravel", "view"):
    setattr(ndarray, _name, _view(_name))
for _name in ("sum", "mean", "max", "min", "all", "any"):
    setattr(ndarray, _name, _reduction(_name))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "or", "and"):
    setattr(ndarray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "xor", "lshift", "rshift"):
    setattr(ndarray, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(ndarray, f"__r{_name}__", _operator(getattr(operator, _name), reflected=True))
    setattr(ndarray, f"__i{_name}__", _operator(getattr(operator, f"i{_name}"), in_place=True))
