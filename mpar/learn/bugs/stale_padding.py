"""Moments saved in a buffer padded for 4 ranks are read at the offsets for 3.

The weights are right, and so is the first loss after the resume. The moments are displaced, which spoils
the update after it. Sizes that need no padding hide this.
"""

import numpy as np

from mpar.layout.buckets import padded_offsets
from mpar.learn.hunt import State, hunt

RANKS = 1


def reload(state: State) -> State:
    for moment in ("exp_avg/", "exp_avg_sq/"):
        tensors = {name: tensor for name, tensor in state.items() if name.startswith(moment)}
        old, new = (padded_offsets([tensor.size for tensor in tensors.values()], 4, ranks) for ranks in (4, 3))
        buffer = np.zeros(max(old[-1], new[-1]), np.float32)
        for tensor, start in zip(tensors.values(), old, strict=False):
            buffer[start : start + tensor.size] = tensor.ravel()
        for (name, tensor), start in zip(tensors.items(), new, strict=False):
            state[name] = buffer[start : start + tensor.size].reshape(tensor.shape)
    return state


if __name__ == "__main__":
    hunt(reload=reload)
