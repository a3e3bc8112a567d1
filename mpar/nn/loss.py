"""Cross-entropy over a split vocabulary. The logits stay where they are: three numbers a token travel."""

from collections.abc import Callable
from typing import Any

from mpar.arrays import Array
from mpar.nn.batch import IGNORE, MicroBatch
from mpar.nn.context import Context
from mpar.nn.embedding import local_ids
from mpar.nn.layer import Layer


class VocabParallelCrossEntropy(Layer):
    """Takes logits [batch, seq, vocab/tp] and adds to batch.loss.

    Each token's loss is divided by the global batch's count of targets. So the loss and the gradients
    are plain sums over micro-batches and replicas, however unevenly the targets fall.

    With `in_place`, the gradient is written over the logits, which the layer before must then not have saved.

    `extra` adds a term of your own to each token's training loss. It takes the log of the softmax's denominator, as
    [tokens, 1], and returns the term and its derivative.
    """

    def __init__(
        self,
        ctx: Context,
        vocab: int,
        *,
        in_place: bool = False,
        extra: Callable[[Array], tuple[Array, Array]] | None = None,
    ) -> None:
        self.ops, self.tp, self.vocab = ctx.ops, ctx.tp, vocab
        self.own = ctx.tp.share(vocab)
        self.in_place, self.extra = in_place, extra

    def forward(self, logits: Array, batch: MicroBatch) -> tuple[None, Any]:
        ops, tp = self.ops, self.tp
        columns = local_ids(batch.targets, self.own)  # -1 where the target is on another rank
        has_target = batch.targets != IGNORE
        divisor = max(batch.target_count, 1) if batch.row_divisors is None else batch.row_divisors[:, None]
        weight = ops.xp.asarray((has_target / divisor).reshape(-1, 1).astype(ops.wide_dtype))  # [tokens, 1]

        if not self._is_one_pass(batch):
            # Each of these is [tokens, 1]. `collapse` does nothing, except in ops/exact.py.
            peak = tp.all_reduce(ops.largest_logit(logits), op="max", why="find each token's largest logit")
            partial = ops.partial_exp_sum(logits, peak, self.vocab)
            total = ops.collapse(tp.all_reduce(partial, why="sum the softmax's denominator"))
            target = tp.all_reduce(ops.target_logit(logits, columns), why="fetch the target's logit")
            losses = ops.log(total) + (peak - target)
            if self.extra and batch.training:
                term, derivative = self.extra(ops.log(total) + peak)
                losses = losses + term
                total = total / (1 + derivative)  # so backward gives (1 + derivative) x softmax - one-hot
            saved = (logits, columns, peak, total, weight)
        else:
            losses, saved = ops.cross_entropy(logits, columns, weight, batch.grad_scale)
        if tp.rank == 0:  # every tp rank has the same losses, and they count once
            ops.add_loss(batch.loss, losses * weight, batch.target_count)
        return None, saved

    def backward(self, saved: Any, dy: None, batch: MicroBatch) -> Array:
        if self._is_one_pass(batch):
            return saved
        # No message: with the denominator known, a logit's gradient depends on that logit alone.
        logits, columns, peak, total, weight = saved
        if not self.in_place:
            logits = logits.copy()
        return self.ops.logits_grad(logits, columns, peak, total, weight * batch.grad_scale)

    def _is_one_pass(self, batch: MicroBatch) -> bool:
        """With no message to wait for, forward makes the gradient too, while a token's logits are in the cache."""
        return self.tp.size == 1 and self.in_place and batch.training and not self.extra
