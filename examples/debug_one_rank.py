"""Stop one rank in pdb, whichever it is, while the others wait.

    mpirun -n 4 python examples/debug_one_rank.py 2 $(tty) < /dev/null

A launcher gives its input to rank 0 alone. So it gets none, and the chosen rank opens the terminal itself.
"""

import pdb
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import mpar

chosen, terminal = int(sys.argv[1]), Path(sys.argv[2])

with mpar.connect(hang_timeout=0) as world:  # with no deadline, as the other ranks will wait for a long time
    comm = world.watch(MPI.COMM_WORLD)
    x = np.full(3, 10.0 * comm.rank)
    if comm.rank == chosen:
        pdb.Pdb(stdin=terminal.open(), stdout=terminal.open("w")).set_trace()
    comm.Allreduce(MPI.IN_PLACE, x)
    world.say(f"the sum is {x}")
