"""Stands in for `python`: it has a server of tests/support/warm.py run its arguments, and ends as that run does.

It imports next to nothing, since hundreds of ranks start through it.
"""

import _signal
import _socket
import marshal
import os
import sys

PASSED_ON = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGUSR1)


def main(folder):
    rank = os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("RANK") or 0
    server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    server.connect(f"{folder}/{int(rank) % 2}")
    files = [0, 1, 2]
    if "PMI_FD" in os.environ:  # MPICH's launcher talks to a rank over this one
        files.append(int(os.environ["PMI_FD"]))
    request = marshal.dumps((sys.argv[1:], dict(os.environ), os.getcwd(), files))
    handles = b"".join(number.to_bytes(4, sys.byteorder) for number in files)
    server.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, handles)])

    worker = int(server.recv(64))
    for number in PASSED_ON:
        _signal.signal(number, lambda number, _: os.kill(worker, number))
    status = int(server.recv(64))
    if status < 0:
        if -status in PASSED_ON:
            _signal.signal(-status, _signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)
