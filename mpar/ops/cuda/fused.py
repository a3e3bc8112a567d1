"""Each method here stands in for the plain one of the same name, which says what it does."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from mpar.arrays import Array, DType
from mpar.comm.group import Group
from mpar.ops import Ops
from mpar.ops.activation import CUBIC, LINEAR
from mpar.ops.adamw import AdamStep
from mpar.ops.attention import Heads
from mpar.ops.cuda.blas import gemm
from mpar.ops.cuda.kernels import Launcher
from mpar.ops.primitives import rows_of

ROWS_PER_RUN = 32  # that one thread sums for a gain's gradient


class CudaOps(Ops):
    query_tile = 256

    def __init__(self, dtype: DType, grad_dtype: DType) -> None:
        super().__init__(dtype, cupy)
        self.launch = Launcher(cupy, self.dtype, grad_dtype)

    def _rows(self, x: Array) -> Array:
        return cupy.ascontiguousarray(rows_of(x))

    def _column(self, rows: Array) -> Array:
        return cupy.empty((len(rows), 1), self.wide_dtype)

    def product(self, a: Array, b: Array) -> Array:
        return gemm(a, b, cupy.empty((*a.shape[:-1], b.shape[-1]), self.wide_dtype))

    def matmul(self, a: Array, b: Array, *, split: Group | None = None, length: int | None = None) -> Array:
        out = cupy.empty((*a.shape[:-1], b.shape[-1]), self.wide_dtype if split and split.size > 1 else self.dtype)
        gemm(rows_of(a), b, rows_of(out))
        return out

    def add_weight_grad(self, grad: Array, a: Array, b: Array, lengths: Sequence[int] | None = None) -> None:
        gemm(rows_of(a).T, rows_of(b), grad, accumulate=True)

    def add_token_sum(self, grad: Array, x: Array, times: Array = None) -> None:
        if times is not None:
            return super().add_token_sum(grad, x, times)
        rows = rows_of(x)
        gemm(cupy.ones((1, len(rows)), self.dtype), rows, grad.reshape(1, grad.size), accumulate=True)

    def add_rows(self, grad: Array, ids: Array, x: Array) -> None:
        tokens = np.argsort(ids.ravel(), kind="stable")[np.count_nonzero(ids < 0) :]
        rows, starts = np.unique(ids.ravel()[tokens], return_index=True)
        lists = (cupy.asarray(values.astype(np.int64)) for values in (rows, np.append(starts, len(tokens)), tokens))
        self.launch.per_row("add_rows", len(rows), grad.shape[1], grad, self._rows(x), *lists, grad.shape[1])

    def norm(self, x: Array, gain: Array, bias: Array | None, eps: float) -> tuple[Array, Any]:
        rows, centred = self._rows(x), bias is not None
        y, means, scales = cupy.empty(x.shape, self.dtype), self._column(rows), self._column(rows)
        arrays = (rows, gain, bias if centred else gain, y, means, scales)
        self.launch.per_row("norm_forward", len(rows), gain.size, *arrays, gain.size, centred, eps)
        return y, (rows, means, scales)

    def norm_backward(self, saved: Any, dy: Array, gain: Array, dgain: Array, dbias: Array | None) -> Array:
        (x, means, scales), dx, width = saved, cupy.empty(dy.shape, self.dtype), gain.size
        dy, partial = self._rows(dy), cupy.empty((-(-len(x) // ROWS_PER_RUN), width), self.wide_dtype)
        self.launch.per_row("norm_backward", len(x), width, x, dy, gain, means, scales, dx, width, dbias is not None)
        self.launch.per_element(
            "norm_gain_grad", partial.size, x, dy, means, scales, partial, len(x), width, ROWS_PER_RUN
        )
        self._accumulate(dgain, partial.sum(axis=0))
        if dbias is not None:
            self.add_token_sum(dbias, dy)
        return dx

    def gelu(self, x: Array, bias: Array | None) -> tuple[Array, Array]:
        return self._activate("bias_gelu", x, bias, x.shape[-1], LINEAR, CUBIC)

    def swiglu(self, x: Array, bias: Array | None) -> tuple[Array, Array]:
        return self._activate("swiglu", x, bias, x.shape[-1] // 2)

    def _activate(
        self, kernel: str, x: Array, bias: Array | None, width: int, *constants: float
    ) -> tuple[Array, Array]:
        y, has_bias = cupy.empty((*x.shape[:-1], width), self.dtype), bias is not None
        self.launch.per_row(kernel, len(rows_of(x)), width, x, bias if has_bias else x, y, width, has_bias, *constants)
        return y, x

    def rotate(self, qkv: Array, heads: Heads, cos: Array, sin: Array) -> None:
        (batch, length, width), turned, pairs = qkv.shape, heads.kv * (heads.group + 1), heads.dim // 2
        self.launch.per_row("rotate", batch * length, turned * pairs, qkv, cos, sin, length, width, turned, pairs)

    def causal_exp(self, scores: Array, tile: int, scale: float) -> tuple[Array, Array]:
        weights, totals = cupy.empty(scores.shape, self.dtype), cupy.empty((*scores.shape[:-1], 1), self.wide_dtype)
        self.launch.per_row(
            "causal_exp", totals.size, scores.shape[-1], scores, weights, totals, scores.shape[-1], tile, scale
        )
        return weights, totals

    def softmax_backward(self, weights: Array, dweights: Array, mean: Array) -> Array:
        dscores, keys = cupy.empty(weights.shape, self.dtype), weights.shape[-1]
        self.launch.per_row("softmax_backward", mean.size, keys, weights, dweights, mean, dscores, keys)
        return dscores

    def largest_logit(self, logits: Array) -> Array:
        peaks, width = self._column(rows_of(logits)), logits.shape[-1]
        self.launch.per_row("largest_logit", len(peaks), width, logits, peaks, width)
        return peaks

    def partial_exp_sum(self, logits: Array, peak: Array, vocab: int) -> Array:
        totals, width = self._column(peak), logits.shape[-1]
        self.launch.per_row("exp_sum", len(peak), width, logits, peak, totals, width)
        return totals

    def logits_grad(self, logits: Array, columns: Array, peak: Array, total: Array, weight: Array) -> Array:
        columns, width = cupy.asarray(columns.ravel().astype(np.int64)), logits.shape[-1]
        self.launch.per_row("logits_grad", len(peak), width, logits, columns, peak, total, weight, width)
        return logits

    def adamw(self, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, step: AdamStep) -> None:
        # 1 - beta is taken on the host: in float32, 1 - 0.999 would be wrong in the fifth digit.
        betas = (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2)
        numbers = (step.grad_factor, step.keep, *betas, step.step_size, step.root_correction, step.eps)
        self.launch.per_element("adamw", weights.size, weights, grad, exp_avg, exp_avg_sq, weights.size, *numbers)
