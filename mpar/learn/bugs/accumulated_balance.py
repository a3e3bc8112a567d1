"""The experts' balance loss is multiplied by the number of micro-batches.

The cross-entropy is divided by the whole step's targets, so micro-batches are summed. A balance loss that is a
mean over one micro-batch is then summed with it. One micro-batch hides this. The Trainer of transformers 5.27.1
multiplies Mixtral's balance loss in this way, by the accumulation steps and by the number of processes.
"""

from dataclasses import replace
from unittest.mock import patch

from mpar.arrays import Array
from mpar.learn.hunt import EXPERTS, hunt
from mpar.nn import MicroBatch
from mpar.nn.router import Router

RANKS = 1
correct = Router._pressure


def pressure(self: Router, chosen: Array, batch: MicroBatch) -> Array:
    alone = replace(batch, global_rows=len(batch.rows))
    return correct(self, chosen, alone)


if __name__ == "__main__":
    hunt(patch.object(Router, "_pressure", pressure), model=EXPERTS, balance=0.01, gradient_accumulation_steps=4)
