"""PaLM's z-loss, which keeps the logits from drifting: each token's loss gains COEFFICIENT * log(Z)^2.

Z is the softmax's denominator. The cross-entropy has already summed it over tp, so nothing more is computed or sent.

mpirun -n 4 python -m mpar.train --model examples/z_loss.py --max_steps 10
"""

from typing import Any

import mpar
from mpar import nn

COEFFICIENT = 1e-4


def z_loss(log_z: Any) -> tuple[Any, Any]:
    """The term, and its derivative."""
    return COEFFICIENT * log_z * log_z, 2 * COEFFICIENT * log_z


def edit(ctx: nn.Context, layer: nn.Layer) -> nn.Layer:
    if isinstance(layer, nn.VocabParallelCrossEntropy):
        return nn.VocabParallelCrossEntropy(ctx, layer.vocab, in_place=True, extra=z_loss)
    return layer


def model(config: dict[str, Any] | None) -> nn.Model:
    """`config` is that of --weights, if it is given."""
    return nn.edited(mpar.family(config or "tiny-llama"), edit)
