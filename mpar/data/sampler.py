"""Which sample goes where. The global batch of a step depends on the seed and the step alone.

Its rows are dealt to the replicas in turn, a micro-batch at a time. 2 replicas, micro-batches of 2:

    row        0 1 | 2 3 | 4 5 | 6 7
    replica     0  |  1  |  0  |  1
"""

from dataclasses import dataclass

import numpy as np

from mpar.arrays import Array
from mpar.data.datasets import Dataset
from mpar.nn import IGNORE, MicroBatch
from mpar.ops import random

NO_SAMPLE = -1


def sample_order(start: int, count: int, samples: int, seed: int | None) -> Array:
    """Samples [start, start + count) of the endless run of epochs, each shuffled unless `seed` is None."""
    epochs, ids = np.divmod(np.arange(start, start + count), samples)
    if seed is not None:
        for epoch in range(epochs[0], epochs[-1] + 1):
            ids[epochs == epoch] = random.shuffled(random.key(seed, "epoch", epoch), ids[epochs == epoch], samples)
    return ids


@dataclass(frozen=True)
class Sampler:
    seq_len: int
    micro_batch: int
    replica: int
    replicas: int
    pad_to: str  # "run": seq_len; "step": the step's longest sample; "message": the micro-batch's

    def micro_batches(self, data: Dataset, ids: Array, step: int, loss: Array) -> list[MicroBatch]:
        """This replica's part of the global batch `ids`. NO_SAMPLE stands for a row of padding."""
        sizes = np.where((ids == NO_SAMPLE)[:, None], 0, data.sizes(np.maximum(ids, 0)))
        lengths, target_count = sizes[:, 0], int(sizes[:, 1].sum())
        batches = []
        for first in range(self.replica * self.micro_batch, len(ids), self.replicas * self.micro_batch):
            rows = slice(first, first + self.micro_batch)
            length = max(1, {"run": self.seq_len, "step": lengths.max(), "message": lengths[rows].max()}[self.pad_to])
            inputs, targets = (
                np.zeros((self.micro_batch, length), np.int64),
                np.full((self.micro_batch, length), IGNORE),
            )
            for row, (index, used) in enumerate(zip(ids[rows].tolist(), lengths[rows].tolist(), strict=True)):
                if used:
                    inputs[row, :used], targets[row, :used] = data.sample(index)
            batches.append(
                MicroBatch(inputs, targets, target_count, loss, step, first, len(ids), lengths[rows], ids[rows])
            )
        return batches
