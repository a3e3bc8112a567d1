"""Context-parallel ranks never sum their gradients when there is one replica.

Each cp rank has seen only its share of the tokens, so its gradients need the same sum as a replica's. If that sum
is only switched on by data parallelism, the cp ranks' weights drift apart. Two replicas hide this. It was
found in a small stack written for teaching.
"""

from unittest.mock import patch

from mpar.learn.hunt import hunt
from mpar.optim.reducer import Reducer

RANKS = 2
correct = Reducer.finish


def finish(self: Reducer) -> None:
    if self.axes.dp.size > 1:
        correct(self)


if __name__ == "__main__":
    hunt(patch.object(Reducer, "finish", finish), cp=2)
