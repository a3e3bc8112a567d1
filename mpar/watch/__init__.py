"""`world.watch(comm)`: traces, checks and hang reports for a program that is written in plain mpi4py.

methods.py        which methods are watched, and what their arguments mean
buffers.py        the type and size of an mpi4py buffer
calls.py          making one call in view of the monitor
communicator.py   the subclass of mpi4py's communicator that sends its methods there
"""
