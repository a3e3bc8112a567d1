"""Hang reports, checks and traces for programs that are not written with mpar. Start with session.py.

`python -m mpar.watch SCRIPT` runs one with no edit. It looks, and does not touch: the job does what it would have done.
How a hang is found and explained is in comm/hangs/, and mpi4py's calls are read in comm/watched/.

    __main__.py       the command, which waits for the script or its children to import a library
    session.py        one process of the script, from its first import to its end
    mpi_script.py     joining and leaving a job of mpi4py's
    pytorch/          the same for torch.distributed, and its calls

A report also lists the calls of other threads, whose waits have no deadline. If ranks are at one line of the script, as
under a framework's `train()`, it gives the frames where their stacks part. Until the ranks have met, each can only
speak for itself, and rank N waits N + 1 times as long before it does. They have at least a minute to meet, however
short the deadline.
"""
