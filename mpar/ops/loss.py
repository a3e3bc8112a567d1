"""The local phases of a cross-entropy whose vocabulary is split. The layer has the collectives between.

logits: [batch, seq, vocab/tp]. `columns` is on the host: each token's target among this rank's
columns, or -1 where the target is on another rank or there is none.
"""

import numpy as np

from mpar.arrays import Array
from mpar.ops.primitives import Primitives, rows_of


class LossOps(Primitives):
    def largest_logit(self, logits: Array) -> Array:
        """[tokens, 1]. A rank with no columns offers -inf."""
        rows = rows_of(logits)
        if not rows.shape[1]:
            return self.xp.full((len(rows), 1), -np.inf, self.wide_dtype)
        return self.wide(rows.max(axis=-1, keepdims=True))

    def partial_exp_sum(self, logits: Array, peak: Array, vocab: int) -> Array:
        """This rank's part of each token's sum of exp(logit - peak). See `collapse`."""
        rows = rows_of(logits)
        powers = (self.exp(self.wide(rows[part]) - peak[part]) for part in self.chunks(*rows.shape))
        return self.xp.concatenate([self.partial_sum(chunk, vocab) for chunk in powers], axis=-2)

    def target_logit(self, logits: Array, columns: Array) -> Array:
        """[tokens, 1], zero where this rank does not hold the target."""
        xp, rows = self.xp, rows_of(logits)
        picked = xp.zeros((len(rows), 1), self.wide_dtype)
        tokens = np.flatnonzero(columns >= 0)
        if tokens.size:
            at = xp.asarray(tokens), xp.asarray(columns.ravel()[tokens])
            picked[at[0], 0] = self.wide(rows[at])
        return picked

    def logits_grad(self, logits: Array, columns: Array, peak: Array, total: Array, weight: Array) -> Array:
        """Overwrite the logits with weight * (softmax - one-hot). peak, total and weight: [tokens, 1]."""
        xp, rows, columns = self.xp, rows_of(logits), columns.ravel()
        factor = weight / total
        for part in self.chunks(*rows.shape):
            grad = self.wide(rows[part])
            grad -= peak[part]
            grad = self.exp(grad)
            grad *= factor[part]
            tokens = np.flatnonzero(columns[part] >= 0)
            if tokens.size:
                at = xp.asarray(tokens), xp.asarray(columns[part][tokens])
                grad[at] -= weight[part][at[0], 0]
            if grad.dtype != rows.dtype:
                rows[part] = grad
        return rows.reshape(logits.shape)
