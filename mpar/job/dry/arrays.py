"""Arrays that have only a shape and a type, and a count of the bytes that they would take.

NumPy's functions hand such an array to it, by `__array_ufunc__` and `__array_function__`. It works out the result's
shape for the common ones, and for any other it runs NumPy's own on zeros.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from mpar.arrays import Array, DType
from mpar.errors import MparError
from mpar.layout.blocks import Shape, replaced

MOST_ZEROS = 2**27  # elements that may really be allocated, for a function that has no rule here
VIEWS = ("reshape", "ravel", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "broadcast_to", "view")
REDUCTIONS = ("sum", "prod", "max", "min", "mean", "var", "std", "all", "any", "argmax", "argmin")
SAME_SHAPE = ("copy", "clip", "cumsum", "flip", "roll", "round", "tril", "triu", "ascontiguousarray")
IN_PLACE = ("copyto", "put_along_axis")


class Memory:
    """Stands in for `xp`, and keeps count of the live arrays that it has made."""

    def __init__(self) -> None:
        self.live = self.peak = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def empty(self, shape: Any, dtype: Any = float) -> "DryArray":
        ghost = _ghost(tuple(shape) if np.iterable(shape) else (shape,), np.dtype(dtype))
        return DryArray(ghost, _Allocation(self, ghost.size * ghost.itemsize))

    zeros = ones = empty

    def full(self, shape: Any, value: Any, dtype: Any = None) -> "DryArray":
        return self.empty(shape, dtype or np.asarray(value).dtype)

    def arange(self, *limits: Any, dtype: Any = None) -> "DryArray":
        return self.asarray(np.arange(*limits, dtype=dtype))

    def asarray(self, x: Any, dtype: Any = None) -> "DryArray":
        if isinstance(x, DryArray):
            return x.astype(dtype or x.dtype, copy=False)
        x = np.asarray(x, dtype)
        return self.empty(x.shape, x.dtype)

    array = ascontiguousarray = asarray


class _Allocation:
    """An array and its views share one of these, so it is freed when the last of them goes."""

    def __init__(self, memory: Memory, nbytes: int) -> None:
        self.memory, self.nbytes = memory, nbytes
        memory.live += nbytes
        memory.peak = max(memory.peak, memory.live)

    def __del__(self) -> None:
        self.memory.live -= self.nbytes


def _ghost(shape: Shape, dtype: DType) -> Array:
    """A NumPy array whose elements are all the same zero, so NumPy can work out its views for nothing."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


class DryArray(NDArrayOperatorsMixin):
    flags = SimpleNamespace(c_contiguous=True)

    def __init__(self, ghost: Array, allocation: _Allocation) -> None:
        self.ghost, self.allocation = ghost, allocation
        self.namespace = allocation.memory
        self.shape, self.dtype, self.ndim = ghost.shape, ghost.dtype, ghost.ndim
        self.size, self.itemsize, self.nbytes = ghost.size, ghost.itemsize, ghost.nbytes

    @property
    def strides(self) -> Shape:
        return tuple(self.itemsize * math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    @property
    def T(self) -> "DryArray":
        return DryArray(self.ghost.T, self.allocation)

    def __len__(self) -> int:
        return len(self.ghost)

    def __iter__(self) -> Iterator["DryArray"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return False

    def __float__(self) -> float:
        return 0.0

    def get(self) -> Array:
        """What the host reads. Each row ranks its columns one further round, so a router's choices come out even."""
        if self.ndim < 2 or not self.size:
            return np.zeros(self.shape, self.dtype)
        row, column = np.arange(self.size // self.shape[-1])[:, None], np.arange(self.shape[-1])
        return ((row - column) % self.shape[-1]).astype(self.dtype).reshape(self.shape)

    def astype(self, dtype: Any, copy: bool = True) -> "DryArray":
        return self if self.dtype == dtype and not copy else self.namespace.empty(self.shape, dtype)

    def fill(self, value: object) -> None:
        pass

    def __setitem__(self, index: Any, value: Any) -> None:
        pass

    def __getitem__(self, index: Any) -> "DryArray":
        items = index if isinstance(index, tuple) else (index,)
        picks = [item for item in items if isinstance(item, DryArray | np.ndarray | list)]
        if not picks:
            return DryArray(self.ghost[items if Ellipsis in items else (*items, ...)], self.allocation)
        if len(picks) == len(items) and all(_ghosts(pick).dtype != bool for pick in picks):
            picked = np.broadcast_shapes(*map(np.shape, picks))
            return self.namespace.empty((*picked, *self.shape[len(picks) :]), self.dtype)
        return _on_zeros(self.namespace, lambda x, at: x[at], (self, items), {})  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """A method such as `sum` or `reshape`."""
        if name in VIEWS:
            return lambda *arguments: _view(self, getattr(self.ghost, name)(*arguments))
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return partial(np.ravel if name == "flatten" else getattr(np, name), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **keywords: Any) -> Any:
        if out:
            return out[0]
        if method == "at":
            return None
        if method != "__call__" or (ufunc.signature and ufunc is not np.matmul):
            return _on_zeros(self.namespace, getattr(ufunc, method), inputs, keywords)
        shapes = [getattr(x, "shape", ()) for x in inputs]
        shape = _product_shape(*shapes) if ufunc is np.matmul else np.broadcast_shapes(*shapes)
        with np.errstate(all="ignore"):
            samples = ufunc(*map(_sample, inputs), **keywords)
        if ufunc.nout > 1:
            return tuple(self.namespace.empty(shape, sample.dtype) for sample in samples)
        return self.namespace.empty(shape, samples.dtype)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name, first, new = function.__name__, arguments[0], self.namespace.empty
        if name in IN_PLACE:
            return None
        if name in ("shape", "ndim", "size", "result_type"):
            return function(*_ghosts(arguments), **keywords)
        if name in VIEWS:
            return _view(first, function(*_ghosts(arguments), **keywords))
        if name in ("split", "array_split"):
            return [_view(first, part) for part in function(*_ghosts(arguments), **keywords)]
        if keywords.get("out") is not None:
            return keywords["out"]
        if name in SAME_SHAPE or name.endswith("_like"):
            return new(first.shape, keywords.get("dtype") or first.dtype)
        if name in REDUCTIONS:
            return _reduced(function, *arguments, **keywords)
        if name in RULES:
            dtype = np.result_type(*(x.dtype for x in _arrays_in(arguments[RULES[name][1]])))
            return new(RULES[name][0](*arguments, **keywords), dtype)
        return _on_zeros(self.namespace, function, arguments, keywords)


def _view(x: DryArray, ghost: Array) -> DryArray:
    return DryArray(ghost, x.allocation)


def _ghosts(value: Any) -> Any:
    if isinstance(value, list) and not any(isinstance(item, DryArray) for item in value):
        return np.asarray(value)
    if isinstance(value, list | tuple):
        return tuple(map(_ghosts, value))
    return value.ghost if isinstance(value, DryArray) else value


def _arrays_in(value: Any) -> list[Array]:
    if isinstance(value, list | tuple):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, DryArray | np.ndarray) else []


def _sample(x: Any) -> Any:
    """One element, to learn the type of a result from."""
    return np.zeros((1,) * x.ndim, x.dtype) if isinstance(x, DryArray | np.ndarray) else x


def _on_zeros(memory: Memory, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if sum(array.size for array in _arrays_in(arguments)) > MOST_ZEROS:
        raise MparError(f"a dry run has no rule for {function.__name__}, and its arrays are too large to try it on")
    with np.errstate(all="ignore"):
        result = function(*_ghosts(arguments), **{key: _ghosts(value) for key, value in keywords.items()})
    return type(result)(map(memory.asarray, result)) if isinstance(result, list | tuple) else memory.asarray(result)


def _product_shape(a: Shape, b: Shape) -> Shape:
    if a[-1] != b[-2:][0]:
        raise ValueError(f"cannot multiply {list(a)} by {list(b)}")
    columns = b[-1:] if len(b) > 1 else ()
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns)


def _reduced(function: Any, x: DryArray, axis: Any = None, **keywords: Any) -> Any:
    """One number for a whole array is a real zero, so that a check of its range passes."""
    sample = function(_sample(x), axis, **keywords)
    if axis is None and not keywords.get("keepdims"):
        return sample
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    shape = [1 if n in axes else size for n, size in enumerate(x.shape) if n not in axes or keywords.get("keepdims")]
    return x.namespace.empty(shape, sample.dtype)


def _concatenated(arrays: Any, axis: int = 0) -> Shape:
    return replaced(arrays[0].shape, axis, sum(array.shape[axis] for array in arrays))


def _stacked(arrays: Any, axis: int = 0) -> Shape:
    return replaced(np.expand_dims(_ghosts(arrays[0]), axis).shape, axis, len(arrays))


def _contracted(subscripts: str, *operands: Any, **_: Any) -> Shape:
    if "->" not in subscripts or "." in subscripts:
        return tuple(np.einsum(subscripts, *_ghosts(operands)).shape)
    inputs, output = subscripts.replace(" ", "").split("->")
    sizes = {
        letter: n
        for word, x in zip(inputs.split(","), operands, strict=True)
        for letter, n in zip(word, x.shape, strict=True)
    }
    return tuple(sizes[letter] for letter in output)


# For a function's name: its result's shape, and the arguments whose type it has.
RULES: dict[str, tuple[Callable[..., Shape], slice]] = {
    "concatenate": (_concatenated, slice(1)),
    "stack": (_stacked, slice(1)),
    "einsum": (_contracted, slice(1, None)),
    "dot": (lambda a, b: _product_shape(a.shape, b.shape), slice(2)),
    "repeat": (lambda x, repeats, axis: replaced(x.shape, axis, x.shape[axis] * repeats), slice(1)),
    "take_along_axis": (lambda x, indices, axis: indices.shape, slice(1)),
    "where": (lambda *arrays: np.broadcast_shapes(*map(np.shape, arrays)), slice(1, None)),
}
