"""A pipeline's gradients are too large by the number of micro-batches.

The logged loss is divided by that number, but backward starts from the undivided one. Adam and the clip both
divide a common factor out again, which hides this. It was found in a small stack written for teaching.
"""

from typing import Any
from unittest.mock import patch

from mpar.arrays import Array
from mpar.learn.hunt import hunt
from mpar.nn import MicroBatch, VocabParallelCrossEntropy

RANKS = 2
MICRO_BATCHES = 4
correct = VocabParallelCrossEntropy.backward


def backward(self: VocabParallelCrossEntropy, saved: Any, dy: None, batch: MicroBatch) -> Array:
    return correct(self, saved, dy, batch) * MICRO_BATCHES


if __name__ == "__main__":
    hunt(patch.object(VocabParallelCrossEntropy, "backward", backward), pp=2, gradient_accumulation_steps=MICRO_BATCHES)
