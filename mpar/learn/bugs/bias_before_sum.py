"""A row-parallel bias is added before the all-reduce.

Every tp rank contributes it, so the output has it tp times. Zero biases, as at initialisation, hide this.
"""

from unittest.mock import patch

from mpar.arrays import Array
from mpar.learn.hunt import hunt
from mpar.nn import MicroBatch, RowParallelLinear

RANKS = 2


def forward(self: RowParallelLinear, x: Array, batch: MicroBatch) -> tuple[Array, Array]:
    partial = self.ops.matmul(x, self.matrix, split=self.tp, length=self.in_features)
    if self.bias:
        partial += self.bias.data
    return self.ops.finish(self.tp.all_reduce(partial, why="sum the partial products")), x


if __name__ == "__main__":
    hunt(patch.object(RowParallelLinear, "forward", forward), tp=2)
