"""Each method here launches kernels in place of the plain one of the same name, which says what it does."""

import math
from typing import Any

import numpy as np

from mpar.arrays import Array, DType
from mpar.kernels.kernels import Launcher
from mpar.ops import Ops
from mpar.ops.activation import CUBIC, LINEAR
from mpar.ops.adamw import AdamStep
from mpar.ops.attention import Heads, Tile
from mpar.ops.mask import Mask
from mpar.ops.primitives import rows_of

ROWS_PER_RUN = 32  # that one block sums for a gain's gradient
ELEMENTS_PER_BLOCK = 2048  # of a flat array


class FusedOps(Ops):
    description = "fused ops"

    def __init__(self, dtype: DType, xp: Any, launch: Launcher) -> None:
        super().__init__(dtype, xp)
        self.launch = launch

    def _rows(self, x: Array) -> Array:
        return self.xp.ascontiguousarray(rows_of(x))

    def _column(self, rows: Array) -> Array:
        return self.xp.empty((len(rows), 1), self.wide_dtype)

    def _or_zeros(self, bias: Array | None, x: Array) -> Array:
        return self.xp.zeros(x.shape[-1], self.dtype) if bias is None else bias

    def add_rows(self, grad: Array, ids: Array, x: Array) -> None:
        tokens = np.argsort(ids.ravel(), kind="stable")[np.count_nonzero(ids < 0) :]
        rows, starts = np.unique(ids.ravel()[tokens], return_index=True)
        lists = (self.xp.asarray(values.astype(np.int64)) for values in (rows, np.append(starts, len(tokens)), tokens))
        self.launch("add_rows", len(rows), grad.shape[1], grad, self._rows(x), *lists, grad.shape[1])

    def norm(self, x: Array, gain: Array, bias: Array | None, eps: float) -> tuple[Array, Any]:
        rows, width = self._rows(x), gain.size
        y, means, scales = self.xp.empty(x.shape, self.dtype), self._column(rows), self._column(rows)
        arrays = (rows, gain, self._or_zeros(bias, x), y, means, scales)
        self.launch("norm_forward", len(rows), width, *arrays, width, bias is not None, eps)
        return y, (rows, means, scales)

    def norm_backward(
        self, saved: Any, dy: Array, gain: Array, dgain: Array, dbias: Array | None, per_token: int = 1
    ) -> Array:
        (x, means, scales), dx, width = saved, self.xp.empty(dy.shape, self.dtype), gain.size
        dy, runs = self._rows(dy), -(-len(x) // ROWS_PER_RUN)
        partial = self.xp.zeros((runs, width), self.wide_dtype)
        self.launch("norm_backward", len(x), width, x, dy, gain, means, scales, dx, width, dbias is not None)
        self.launch("norm_gain_grad", runs, width, x, dy, means, scales, partial, len(x), width, ROWS_PER_RUN)
        self._accumulate(dgain, partial.sum(axis=0))
        if dbias is not None:
            self.add_token_sum(dbias, dy)
        return dx

    def gelu(self, x: Array, bias: Array | None) -> tuple[Array, Array]:
        return self._activate("bias_gelu", x, bias, x.shape[-1], LINEAR, CUBIC)

    def erf_gelu(self, x: Array, bias: Array | None) -> tuple[Array, Array]:
        return self._activate("bias_erf_gelu", x, bias, x.shape[-1], 1 / math.sqrt(2 * math.pi))

    def swiglu(self, x: Array, bias: Array | None) -> tuple[Array, Array]:
        return self._activate("swiglu", x, bias, x.shape[-1] // 2)

    def _activate(self, kernel: str, x: Array, bias: Array | None, width: int, *numbers: float) -> tuple[Array, Array]:
        y = self.xp.empty((*x.shape[:-1], width), self.dtype)
        self.launch(kernel, len(rows_of(x)), width, x, self._or_zeros(bias, x), y, width, *numbers)
        return y, x

    def rotate(self, qkv: Array, heads: Heads, cos: Array, sin: Array) -> None:
        (batch, length, width), turned, pairs = qkv.shape, heads.kv * (heads.group + 1), cos.shape[-1]
        self.launch("rotate", batch * length, pairs, qkv, cos, sin, length, width, turned, heads.dim, pairs)

    def masked_exp(
        self, scores: Array, mask: Mask, tile: Tile, scale: float, peak: Array = None
    ) -> tuple[Array, Array, Array]:
        numerators, has_peak = self.xp.empty(scores.shape, self.dtype), peak is not None
        total = self.xp.empty((*scores.shape[:-1], 1), self.wide_dtype)
        peak = self.xp.ascontiguousarray(peak) if has_peak else self.xp.empty(total.shape, self.wide_dtype)
        arrays = (scores, mask.first[tile.sequences], mask.stop[tile.sequences], numerators, peak, total)
        queries = range(mask.first.shape[1])[tile.queries]
        sizes = (total.size // len(scores), tile.keys, mask.first.shape[1], queries.start, len(queries))
        self.launch("masked_exp", total.size, tile.keys, *arrays, *sizes, has_peak, scale)
        return numerators, peak, None if has_peak else total

    def softmax_backward(self, weights: Array, dweights: Array, mean: Array) -> Array:
        dscores, keys = self.xp.empty(weights.shape, self.dtype), weights.shape[-1]
        self.launch("softmax_backward", mean.size, keys, weights, dweights, mean, dscores, keys)
        return dscores

    def largest_logit(self, logits: Array) -> Array:
        peaks, width = self._column(rows_of(logits)), logits.shape[-1]
        self.launch("largest_logit", len(peaks), width, logits, peaks, width)
        return peaks

    def partial_exp_sum(self, logits: Array, peak: Array, vocab: int) -> Array:
        totals, width = self._column(peak), logits.shape[-1]
        self.launch("exp_sum", len(peak), width, logits, peak, totals, width)
        return totals

    def logits_grad(self, logits: Array, columns: Array, peak: Array, total: Array, weight: Array) -> Array:
        columns, width = self.xp.asarray(columns.ravel().astype(np.int64)), logits.shape[-1]
        self.launch("logits_grad", len(peak), width, logits, columns, peak, total, weight, width)
        return logits

    def adamw(self, weights: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, step: AdamStep) -> None:
        # 1 - beta is taken on the host: in float32, 1 - 0.999 would be wrong in the fifth digit.
        betas = (step.beta1, 1 - step.beta1, step.beta2, 1 - step.beta2)
        corrected = (step.step_size * step.root_correction, step.eps * step.root_correction)
        arrays, width = (weights, grad, exp_avg, exp_avg_sq), ELEMENTS_PER_BLOCK
        numbers = (weights.size, width, step.grad_factor, step.keep, *betas, *corrected)
        self.launch("adamw", -(-weights.size // width), width, *arrays, *numbers)
