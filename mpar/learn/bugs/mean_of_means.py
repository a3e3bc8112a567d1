"""Each micro-batch takes its own mean loss, and the means are averaged.

A token in a micro-batch with few targets then weighs more than one in a full micro-batch. Equal counts of
targets hide this.
"""

from typing import Any
from unittest.mock import patch

from mpar.data.sampler import Sampler
from mpar.learn.hunt import hunt
from mpar.nn import IGNORE, MicroBatch

RANKS = 1
correct = Sampler.micro_batches


def micro_batches(self: Sampler, *arguments: Any) -> list[MicroBatch]:
    batches = correct(self, *arguments)
    for batch in batches:
        batch.target_count = int((batch.targets != IGNORE).sum()) * len(batches) * self.replicas
    return batches


if __name__ == "__main__":
    hunt(patch.object(Sampler, "micro_batches", micro_batches), gradient_accumulation_steps=2)
