"""Backward all-reduces a temporary copy of a column-parallel layer's input gradient.

`all_reduce(x.contiguous())` works in place on a copy whenever x is strided, and x stays one rank's part of
the sum. Forward is right, so the first loss is too. Contiguous inputs hide this.
"""

from unittest.mock import patch

from mpar.arrays import Array
from mpar.learn.hunt import hunt
from mpar.nn import ColumnParallelLinear, MicroBatch

RANKS = 2


def backward(self: ColumnParallelLinear, x: Array, dy: Array, batch: MicroBatch) -> Array:
    self.add_weight_grad(x, dy)
    if self.bias:
        self.ops.add_token_sum(self.bias.grad, dy)
    partial = self.ops.matmul(dy, self.matrix.T, split=self.tp, length=self.out_features)
    self.tp.all_reduce(partial.copy(), why="sum the input's gradient")
    return self.ops.finish(partial)


if __name__ == "__main__":
    hunt(patch.object(ColumnParallelLinear, "backward", backward), tp=2)
