"""A vocabulary padded to divide over tp leaves its padding in the softmax.

mpar splits 61 words as 31 and 30. Many stacks pad to 62, and the extra row's logit then takes probability
unless it is masked. The real logits agree, and the loss is too high. A vocabulary that divides hides this.
"""

from unittest.mock import patch

import numpy as np

from mpar.arrays import Array
from mpar.learn.hunt import hunt
from mpar.ops import Ops

RANKS = 2
correct = Ops.partial_exp_sum


def partial_exp_sum(self: Ops, logits: Array, peak: Array, vocab: int) -> Array:
    padding = -(-vocab // 2) - logits.shape[-1]  # rows of zeros, so logits of zero
    return correct(self, np.pad(logits, [(0, 0), (0, 0), (0, padding)]), peak, vocab)


if __name__ == "__main__":
    hunt(patch.object(Ops, "partial_exp_sum", partial_exp_sum), tp=2)
