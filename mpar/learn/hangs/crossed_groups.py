"""Ranks call their groups in different orders.

Each waits in one group for a rank that is waiting in the other. It happens when buckets are reduced as they
become ready, and that order differs from rank to rank.
"""

import numpy as np

import mpar

RANKS = 2

if __name__ == "__main__":
    with mpar.connect(device="cpu", hang_timeout=3) as world:
        groups = [world.group(name="dense"), world.group(name="experts")]
        if world.rank % 2:
            groups.reverse()
        for group in groups:
            group.all_reduce(np.ones(4), why=f"sum the gradients of the {group.name} bucket")
