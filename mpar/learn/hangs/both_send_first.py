"""Two pipeline stages both send before they receive.

Under NCCL's rules a send may wait until its receive is posted. MPI often buffers small messages, which
hides this until they grow. The cure is one grouped call: group.exchange(sends, recvs).
"""

import numpy as np

import mpar

RANKS = 2

if __name__ == "__main__":
    with mpar.connect(device="cpu", hang_timeout=3) as world:
        pipeline, peer = world.group(name="pp"), world.rank ^ 1
        if peer < world.size:
            pipeline.send(np.ones(4), peer, why="send gradient" if world.rank % 2 else "send activation")
            pipeline.recv(np.empty(4), peer, why="receive")
