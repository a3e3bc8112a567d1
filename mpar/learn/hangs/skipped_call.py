"""One rank skips a collective.

It finds an overflow in its own gradients and skips the update, with the all-reduce in it. A decision like
this has to be reduced first, so that all ranks take the same branch.
"""

import numpy as np

import mpar

RANKS = 4

if __name__ == "__main__":
    with mpar.connect(device="cpu", hang_timeout=3) as world:
        replicas = world.group(name="replicas")
        grad = np.array([np.inf if world.rank == 1 else 1.0])
        if np.isfinite(grad).all():
            replicas.all_reduce(grad * grad, why="sum the squared norm")
        world.host.barrier(why="end the step")
