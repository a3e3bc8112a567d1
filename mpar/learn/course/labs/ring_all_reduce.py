"""Lab: an all-reduce, from sends and receives alone.

The ranks form a ring, and each talks only to the two beside it. The buffer is cut into as many shares as there are
ranks, so that all the links work at once.
"""

import numpy as np
from mpi4py import MPI

from mpar.minimal.comm import Array


def all_reduce(comm: MPI.Intracomm, x: Array) -> None:
    ranks, me = comm.size, comm.rank
    after, before = (me + 1) % ranks, (me - 1) % ranks
    shares = np.array_split(x, ranks)  # views

    # A reduce-scatter. Each running sum goes round once, and ends on the rank whose share it is.
    for turn in range(ranks - 1):
        outgoing, own_term = shares[(me - turn - 1) % ranks], shares[(me - turn - 2) % ranks]
        arrived = np.empty_like(own_term)
        comm.Sendrecv(outgoing, dest=after, recvbuf=arrived, source=before)
        own_term += arrived

    # An all-gather. Each total goes round once.
    for turn in range(ranks - 1):
        outgoing, incoming = shares[(me - turn) % ranks], shares[(me - turn - 1) % ranks]
        comm.Sendrecv(outgoing, dest=after, recvbuf=incoming, source=before)
