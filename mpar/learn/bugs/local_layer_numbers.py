"""Each pipeline stage saves its layers numbered from zero.

The second stage's names collide with the first's, so on loading one layer takes another's weights. Layers
that start identical hide this.
"""

import re

from mpar.learn.hunt import State, hunt

RANKS = 2
LAYERS_PER_STAGE = 2


def saved_as(name: str) -> str:
    return re.sub(r"\.h\.(\d+)\.", lambda layer: f".h.{int(layer[1]) % LAYERS_PER_STAGE}.", name)


def reload(state: State) -> State:
    file = {saved_as(name): tensor for name, tensor in state.items()}
    return {name: file[saved_as(name)] for name in state}


if __name__ == "__main__":
    hunt(reload=reload, pp=2)
