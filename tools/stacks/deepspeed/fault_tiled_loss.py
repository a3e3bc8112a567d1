"""TiledFusedLogitsLoss gives the head a gradient that misses every factor applied to the loss afterwards.

It runs the head's backward inside its own forward, as if the loss had a gradient of 1. Its real backward, in
runtime/sequence_parallel/ulysses_sp.py, then scales only the input's gradient. Its docstring advises taking the sum and
dividing afterwards, and the engine itself divides by the accumulation steps.

With DeepSpeed 0.20.3 or 0.20.4, leaving out the log:

    $ DS_ACCELERATOR=cpu python fault_tiled_loss.py
    tiled=False: loss 3.6924, input's gradient 0.1491, head's 0.7032
    tiled=True: loss 3.6924, input's gradient 0.1491, head's 11.2514
"""

import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss
from torch import Tensor, nn


def summed_loss(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(head(hidden).flatten(0, -2), labels.flatten(), reduction="sum")


for tiled in (False, True):
    torch.manual_seed(0)
    head = nn.Linear(8, 32, bias=False)
    hidden = torch.randn(1, 16, 8, requires_grad=True)
    labels = torch.randint(32, (1, 16))
    if tiled:
        total = TiledFusedLogitsLoss.apply(summed_loss, head, hidden, labels, None, 2, [head.weight], "sum")
    else:
        total = summed_loss(head, hidden, labels)
    loss = total / labels.numel()
    loss.backward()
    print(f"{tiled=}: loss {loss:.4f}, input's gradient {hidden.grad.norm():.4f}, head's {head.weight.grad.norm():.4f}")
