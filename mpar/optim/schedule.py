"""The learning rate and the loss scale."""

import math
from dataclasses import dataclass

import numpy as np

from mpar.ops import portable


def learning_rate(step: int, peak: float, kind: str, warmup: int, total: int, floor: float = 0.0) -> float:
    """For step 1, 2, .., as transformers' schedulers give it: a warm-up starts from zero, a decay ends at `floor`."""
    done = step - 1
    if done < warmup:
        return peak * (done / warmup)
    progress = min((done - warmup) / max(total - warmup, 1), 1.0)
    if kind == "cosine":
        return floor + (peak - floor) * 0.5 * (1 + float(portable.sin_cos(np.array([math.pi * progress]))[1][0]))
    return floor + (peak - floor) * (1 - progress) if kind == "linear" else peak


@dataclass
class LossScale:
    """float16 gradients underflow unless the loss is scaled up. The scale halves when they overflow."""

    value: float = 2.0**15
    good_steps: int = 0
    GROWTH_INTERVAL = 1000

    def update(self, overflow: bool) -> None:
        self.good_steps = 0 if overflow else self.good_steps + 1
        if overflow:
            self.value /= 2
        elif self.good_steps == self.GROWTH_INTERVAL:
            self.value, self.good_steps = self.value * 2, 0
