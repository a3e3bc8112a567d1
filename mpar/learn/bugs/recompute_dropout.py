"""The second forward pass of recomputation draws new dropout masks.

Backward then differentiates another function than the one that gave the loss. No dropout hides this.
"""

from dataclasses import replace
from unittest.mock import patch

from mpar.arrays import Array
from mpar.learn.hunt import hunt
from mpar.nn import MicroBatch, Recomputed

RANKS = 1
correct = Recomputed.backward


def backward(self: Recomputed, x: Array, dy: Array, batch: MicroBatch) -> Array:
    return correct(self, x, dy, replace(batch, step=batch.step + 1000))


if __name__ == "__main__":
    hunt(patch.object(Recomputed, "backward", backward), dropout=0.1, recompute=True)
