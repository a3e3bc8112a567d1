"""Watching a program's own calls of mpi4py, for `world.watch(comm)` and `mpar.watch`. Start with communicators.py.

communicators.py  standing in for mpi4py's methods, and making each call in view of the monitor
methods.py        which methods are watched, and what their arguments mean
buffers.py        the type and size of an mpi4py buffer

On intercommunicators, on the results of `Idup` and on persistent requests, it sees that a rank waits, but not for whom.

Under --hang_timeout a collective waits until the rank before has reached the same call, and under --check until all
have. A message to a rank that has ended gets only a warning. After a call that cannot be paired with its other end,
such as a persistent send or a nonblocking receive from any rank, a rank says that it no longer compares the types of
its messages.
"""
