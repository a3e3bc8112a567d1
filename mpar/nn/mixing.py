"""Finding a layer that mixes tokens, but under cp sees only its own rank's.

Its backward may well fit its forward, so finite differences pass it. But it computes something else than on one rank.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mpar.arrays import Array, to_host
from mpar.comm.group import Group
from mpar.nn.batch import MicroBatch, unobserved

NOTICEABLE = 0.01  # of the change at the token itself. Rounding can move other tokens' outputs by less.
UNFETCHED = "mixes tokens, but sends nothing over ctx.cp, so it never sees those that other cp ranks have"


def mixes_unfetched_tokens(
    forward: Callable[[Array, MicroBatch], tuple[Array, object]], x: Array, batch: MicroBatch, cp: Group
) -> bool:
    """It runs forward twice, with the first token changed. The ranks of all the layer's groups call it together."""
    if cp.size == 1 or getattr(x, "ndim", 0) != 3:
        return False

    def calls_over_cp() -> int:
        return sum(count for counter, count in cp.monitor.counters.items() if counter.startswith(cp.identity))

    def output(x: Array) -> Array:
        return forward(x, replace(batch, loss=batch.loss * 0, observe=unobserved))[0]

    changed = x.copy()
    changed[:, :1] = -changed[:, :1]
    calls_before = calls_over_cp()
    y, other_y = output(x.copy()), output(changed)
    if calls_over_cp() > calls_before or getattr(y, "shape", ())[:2] != x.shape[:2] or x.shape[1] < 2:
        return False
    change = np.abs(to_host(y).astype(np.float64) - to_host(other_y).astype(np.float64))
    return bool(change[:, 1:].max() > NOTICEABLE * change[:, :1].max())
