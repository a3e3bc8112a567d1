"""Pipeline parallelism: activations go to the next stage, and their gradients come back. All of pp's messages are here.

The schedule is 1F1B. With two stages and four micro-batches, the forwards (F) and backwards (B) run in this order:

    stage 0     F0 F1    B0 F2 B1 F3 B2    B3
    stage 1        F0 B0 F1 B1 F2 B2 F3 B3

NCCL has no tags, so two ranks must send and receive in the same order. It has no buffers either, so a send may wait
for its receive. That matters where two messages cross: stage 0 has F1's result to send just when stage 1 has B0's.
If both sent first, both would wait for ever. So each makes its send and its receive as one call, `Sendrecv`.
A lone send is MPI's `Ssend`, which always waits, so that a schedule that would hang on GPUs hangs on a CPU too.
"""

import numpy as np

from .comm import Array, Grid
from .model import HIDDEN, MicroBatch, Stage


class Link:
    """A stage's messages, all of one `shape`. At the pipeline's ends, nothing is sent, and a receive gives None."""

    def __init__(self, grid: Grid, shape: tuple[int, ...]) -> None:
        self.xp = grid.xp
        self.pp = grid.pp
        self.shape = shape
        self.previous = grid.pp.rank - 1
        self.next = grid.pp.rank + 1
        self.has_previous = self.previous >= 0
        self.has_next = self.next < grid.pp.size

    def recv_forward(self) -> Array:
        if not self.has_previous:
            return None
        x = self.xp.empty(self.shape, np.float32)
        self.pp.Recv(x, source=self.previous)
        return x

    def send_forward(self, y: Array) -> None:
        if self.has_next:
            self.pp.Ssend(y, dest=self.next)

    def recv_backward(self) -> Array:
        if not self.has_next:
            return None
        dy = self.xp.empty(self.shape, np.float32)
        self.pp.Recv(dy, source=self.next)
        return dy

    def send_backward(self, dx: Array) -> None:
        if self.has_previous:
            self.pp.Ssend(dx, dest=self.previous)

    def send_forward_recv_backward(self, y: Array) -> Array:
        if not self.has_next:
            return None
        dy = self.xp.empty(self.shape, np.float32)
        self.pp.Sendrecv(y, dest=self.next, recvbuf=dy, source=self.next)
        return dy

    def send_backward_recv_forward(self, dx: Array) -> Array:
        """The previous stage is in `send_forward_recv_backward`."""
        if not self.has_previous:
            return None
        x = self.xp.empty(self.shape, np.float32)
        self.pp.Sendrecv(dx, dest=self.previous, recvbuf=x, source=self.previous)
        return x


def one_forward_one_backward(grid: Grid, stage: Stage, batches: list[MicroBatch]) -> float:
    """Adds to the stage's gradients. Returns this replica's term of the loss on the last stage, and 0 on the others."""
    link = Link(grid, (len(batches[0].tokens), HIDDEN))
    later_stages = grid.pp.size - 1 - grid.pp.rank
    warm_up = min(later_stages, len(batches))
    loss = 0.0

    # Fill the pipeline, with one micro-batch for each later stage.
    for micro in range(warm_up):
        x = link.recv_forward()
        y = stage.forward(x, batches[micro])
        link.send_forward(y)

    # Then a backward follows each forward, so the saved activations stop growing.
    for micro in range(warm_up, len(batches)):
        if micro == warm_up:  # later inputs come from send_backward_recv_forward, below
            x = link.recv_forward()
        y = stage.forward(x, batches[micro])
        if stage.is_last:
            loss += y
        dy = link.send_forward_recv_backward(y)
        dx = stage.backward(dy)  # of the oldest micro-batch that is still in the pipeline
        if micro + 1 < len(batches):
            x = link.send_backward_recv_forward(dx)
        else:
            link.send_backward(dx)

    # Drain the pipeline.
    for _ in range(warm_up):
        dy = link.recv_backward()
        dx = stage.backward(dy)
        link.send_backward(dx)
    return loss
