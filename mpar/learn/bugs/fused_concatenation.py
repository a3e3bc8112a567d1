"""A checkpoint's fused QKV shards are concatenated whole.

Two tp ranks saved [q0 k0 v0] and [q1 k1 v1]. Joined end to end, the tensor has the right shape, norm and
values, in the wrong order. Loading on the same tp degree hides this.
"""

import numpy as np

from mpar import Split
from mpar.learn.hunt import State, hunt

RANKS = 1


def reload(state: State) -> State:
    for name in [name for name in state if "c_attn" in name]:
        saved = Split(axis=-1, fused=3).split(state[name], ranks=2)
        state[name] = np.concatenate(saved, axis=-1)
    return state


if __name__ == "__main__":
    hunt(reload=reload)
