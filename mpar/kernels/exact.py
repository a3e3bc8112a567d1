"""Exact mode on a CPU, with the kernels of source/exact.cpp. It gives the bits of ops/exact.py, which explains them.

A product's operands are cut so that their halves lie side by side along the summed axis. Its planes are then

    high = a_high @ b_high          low = [a_high | a_low] @ [b_low ; b_high]
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.comm.launch import thread_count
from mpar.kernels.kernels import Launcher
from mpar.kernels.workers import Workers
from mpar.ops import portable
from mpar.ops.exact import GRID, ExactOps, headroom
from mpar.ops.primitives import rows_of

ROWS_PER_PIECE = 512  # of a product's result. Fewer would have the BLAS spend its time packing the other operand.
WORTH_SHARING = 2**24  # multiplications
Multiply = Callable[[Array, Array], None]  # writes a high and a low plane
EXP_SERIES = np.array(portable.EXP_SERIES)


class FusedExactOps(ExactOps):
    description = "exact ops, compiled"

    def __init__(self, sequences: int, seq_len: int, cp: Group | None, launch: Launcher) -> None:
        super().__init__(sequences, seq_len, np, cp)
        self.launch = launch
        self.workers = Workers(thread_count())

    def product(self, a: Array, b: Array) -> Array:
        out = np.empty((*a.shape[:-1], b.shape[-1]))

        def keep(rows: slice, multiply: Multiply) -> None:
            high = out[..., rows, :]
            low = np.empty(high.shape)
            multiply(high, low)
            if high.flags.c_contiguous:
                self.launch("collapse", 1, 0, high, low, high, high.size)
            else:
                high[...] = self.collapse(np.stack([high, low]))

        self._by_pieces(a, b, None, None, a.shape[-1], keep)
        return out

    def _peaks_across(self, split: Group, rows: Array, b: Array) -> tuple[Array, Array]:
        """One rank has nothing to agree on, and finds them as it cuts."""
        return (None, None) if split.size == 1 else super()._peaks_across(split, rows, b)

    def _planes(self, a: Array, b: Array, a_peak: Array, b_peak: Array, length: int) -> Array:
        planes = np.empty((2, *a.shape[:-1], b.shape[-1]))
        self._by_pieces(a, b, a_peak, b_peak, length, lambda rows, multiply: multiply(*planes[..., rows, :]))
        return planes

    def _add_one_sequence(self, grad: Array, left: Array, right: Array) -> None:
        if self.adds_magnitudes or not grad.flags.c_contiguous:
            return super()._add_one_sequence(grad, left, right)

        def add(rows: slice, multiply: Multiply) -> None:
            high, low = np.empty((2, *grad[rows].shape))
            multiply(high, low)
            largest = np.empty(1)
            self.launch("add_on_grid", 1, 0, grad[rows], high, low, largest, high.size, GRID)
            self._admit(float(largest[0]), self.sequences)

        self._by_pieces(left, right, None, None, self.seq_len, add)

    def _by_pieces(
        self, a: Array, b: Array, a_peak: Array, b_peak: Array, length: int, work: Callable[[slice, Multiply], None]
    ) -> None:
        """Call `work` for each run of the rows of a @ b. It can then use their planes while they are in the cache."""
        inner = a.shape[-1]
        cut = partial(self._halves, unit=2.0 ** -(headroom(length) // 2))
        rights = cut(b.mT, b_peak, high=1).mT  # [..., 2 * inner, n]

        def multiply(rows: slice, high: Array, low: Array) -> None:
            lefts = cut(a[..., rows, :], None if a_peak is None else a_peak[..., rows, :], high=0)
            np.matmul(lefts[..., :inner], rights[..., inner:, :], out=high)
            np.matmul(lefts, rights, out=low)

        count = a.shape[-2]
        pieces = math.ceil(count / ROWS_PER_PIECE)
        if a.size * b.shape[-1] > WORTH_SHARING:
            pieces += -pieces % self.workers.threads
        runs = list(self.runs(count, math.ceil(count / pieces))) if count else []
        self.workers.for_each(lambda rows: work(rows, partial(multiply, rows)), runs)

    def _halves(self, x: Array, peak: Array, high: int, unit: float) -> Array:
        """x [..., rows, width] as [..., rows, 2 * width], with each row's high half at index `high`."""
        *stack, rows, width = x.shape
        peaks = np.empty((*stack, rows)) if peak is None else np.ascontiguousarray(peak)
        settings = (peak is not None, high, unit)
        if x.strides[-1] <= x.strides[-2]:
            halves = np.empty((*stack, rows, 2 * width))
            self.launch("cut_rows", peaks.size, 0, np.ascontiguousarray(x), peaks, halves, width, *settings)
        else:  # it is stored transposed, and so are its halves
            halves = np.empty((*stack, 2 * width, rows)).mT
            arrays = (np.ascontiguousarray(x.mT), peaks, halves.mT)
            self.launch("cut_columns", math.prod(stack), 0, *arrays, width, rows, *settings)
        self._check_range(peaks)
        return halves

    def collapse(self, total: Array) -> Array:
        total, value = np.ascontiguousarray(total), np.empty(total.shape[1:])
        self.launch("collapse", 1, 0, total[:1], total[1:], value, value.size)
        return value

    def sum(self, x: Array) -> Array:
        return self.collapse(self._sum_planes(x, None, x.shape[-1]))

    def _sum_planes(self, x: Array, peak: Array, length: int) -> Array:
        rows, planes = np.ascontiguousarray(rows_of(x)), np.empty((2, *x.shape[:-1], 1))
        peaks = np.empty(len(rows)) if peak is None else np.full(len(rows), peak)
        sizes = (*rows.shape, peak is not None, 2.0 ** -headroom(length))
        self.launch("sum_planes", len(rows), 0, rows, peaks, planes, *sizes)
        if peak is None:
            self._check_range(peaks)
        return planes

    def exp(self, x: Array) -> Array:
        if not x.flags.c_contiguous:
            return super().exp(x)
        self.launch("portable_exp", 1, 0, x, EXP_SERIES, x.size, portable.EXP_LIMIT, *portable.LN2)
        return x
