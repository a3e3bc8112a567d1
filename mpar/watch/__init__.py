"""Traces, checks and hang reports for programs that are not written with mpar.

`python -m mpar.watch SCRIPT` runs one with no edit. Its PyTorch half is in mpar/pytorch.

    __main__.py       the command
    session.py        one process's run of the script, from its first import to its end
    imports.py        acting as the script imports a library
    lines.py          which line of a stack is the user's own
    watchdog.py       the watchdog of a script, which knows how that has ended
    mpi_script.py     putting a watched communicator in the place of MPI.COMM_WORLD

`world.watch(comm)` watches one communicator of mpi4py's.

    communicator.py   the subclass of mpi4py's communicator
    methods.py        which methods are watched, and what their arguments mean
    buffers.py        the type and size of an mpi4py buffer
    calls.py          making one call in view of the monitor
    message_types.py  comparing the two ends of a message
"""
