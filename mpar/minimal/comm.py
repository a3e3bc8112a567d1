"""The ranks, their grid, and what carries arrays between them.

On the CPU, arrays are NumPy's, and a communicator is mpi4py's own. On GPUs, arrays are CuPy's, and a communicator is
an `NcclComm`, which has the same methods. No other file asks which it has.

As mpi4py has it, a method with a capital sends arrays, and one without sends Python objects. Those always go over MPI.
"""

import atexit
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from mpi4py import MPI

Array: TypeAlias = Any  # NumPy's or CuPy's, of float32 unless it holds tokens
world = MPI.COMM_WORLD


class Grid:
    """The ranks, as an array [replica, stage, tp]. A rank has a communicator along each axis, and one for its replica.

    `xp` is the module that makes arrays: numpy or cupy.
    """

    def __init__(self, tp_size: int, pp_size: int, device: str) -> None:
        replicas = world.size // (pp_size * tp_size)
        ranks = world.Create_cart([replicas, pp_size, tp_size])
        self.xp: Any = np
        self.dp: Any = ranks.Sub([True, False, False])  # the ranks that differ from this one only in their replica
        self.pp: Any = ranks.Sub([False, True, False])
        self.tp: Any = ranks.Sub([False, False, True])
        self.replica: Any = ranks.Sub([False, True, True])  # all tp x pp ranks of this rank's replica

        if device == "cuda":
            self.xp = take_a_gpu()
            self.dp = NcclComm(self.dp)
            self.pp = NcclComm(self.pp)
            self.tp = NcclComm(self.tp)
            self.replica = NcclComm(self.replica)


def to_host(x: Array) -> Array:
    return x if isinstance(x, np.ndarray) else x.get()


class Refusal(Exception):
    """A mistake in the flags or the files, in words for the user."""


@contextmanager
def together() -> Iterator[None]:
    """If any rank is refused inside this block, all ranks stop, with one message. So none is left waiting.

    The block itself must send nothing, because a rank may leave it early.
    """
    message = None
    try:
        yield
    except (Refusal, OSError) as error:
        message = str(error)
    messages = [text for text in world.allgather(message) if text]
    if messages:
        if world.rank == 0:
            print(f"mpar: {messages[0]}", file=sys.stderr)
        sys.exit(2)


# The rest of this file is for GPUs.


def take_a_gpu() -> Any:
    """Each rank on a node takes the next of its GPUs. Returns the cupy module."""
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    with together():
        try:
            import cupy
            from cupy.cuda.nccl import NcclCommunicator  # noqa: F401 (it is missing if NCCL is)

            index = node.rank % cupy.cuda.runtime.getDeviceCount()
            cupy.cuda.Device(index).use()
        except (ImportError, RuntimeError) as error:
            raise Refusal(f"--device cuda needs CuPy, NCCL and a GPU: {error}") from None

    # CUDA_VISIBLE_DEVICES can renumber GPUs, so ranks compare UUIDs. CuPy reads those 16 bytes as a C string, which
    # may come out too short, so they compare the PCI bus and the host too. NCCL_HOSTID is NCCL's name for the host.
    properties = cupy.cuda.runtime.getDeviceProperties(index)
    uuid = properties["uuid"][:16].hex()
    host = os.environ.get("NCCL_HOSTID", socket.gethostname())
    gpu = (uuid, properties["pciDomainID"], properties["pciBusID"], host)
    gpus = world.allgather(gpu)
    first_rank_on_it = gpus.index(gpu)
    with together():
        if first_rank_on_it != world.rank:
            raise Refusal(
                f"ranks {first_rank_on_it} and {world.rank} have the same GPU (UUID {uuid}), which NCCL refuses. "
                "Start one rank for each GPU, with --tp and --pp to match, or use --device cpu"
            )
    return cupy


class NcclComm:
    """NCCL, under mpi4py's names.

    Each call is queued on the stream that also computes. So it runs after the work before it, and before the work
    after it, just as a blocking call would.
    """

    def __init__(self, mpi: MPI.Comm) -> None:
        import cupy
        from cupy.cuda import nccl

        self.nccl = nccl
        self.rank = mpi.rank
        self.size = mpi.size
        self.stream = cupy.cuda.get_current_stream().ptr

        # NCCL's ranks find each other by a unique id. One of them makes it, and MPI carries it to the others.
        unique_id = nccl.get_unique_id() if mpi.rank == 0 else None
        unique_id = mpi.bcast(unique_id, root=0)
        self.comm = nccl.NcclCommunicator(mpi.size, unique_id, mpi.rank)
        atexit.register(self.comm.destroy)  # so that all ranks destroy theirs in one order

    def Allreduce(self, sendbuf: Array, recvbuf: Array, op: MPI.Op = MPI.SUM) -> None:
        if sendbuf is MPI.IN_PLACE:
            sendbuf = recvbuf
        nccl_op = self.nccl.NCCL_MAX if op == MPI.MAX else self.nccl.NCCL_SUM
        self.comm.allReduce(
            pointer(sendbuf), pointer(recvbuf), recvbuf.size, self.nccl.NCCL_FLOAT32, nccl_op, self.stream
        )

    def Reduce_scatter_block(self, sendbuf: Array, recvbuf: Array) -> None:
        self.comm.reduceScatter(
            pointer(sendbuf), pointer(recvbuf), recvbuf.size, self.nccl.NCCL_FLOAT32, self.nccl.NCCL_SUM, self.stream
        )

    def Allgather(self, sendbuf: Array, recvbuf: Array) -> None:
        if sendbuf is MPI.IN_PLACE:
            sendbuf = recvbuf.reshape(self.size, -1)[self.rank]
        self.comm.allGather(pointer(sendbuf), pointer(recvbuf), sendbuf.size, self.nccl.NCCL_FLOAT32, self.stream)

    def Bcast(self, buf: Array, root: int) -> None:
        self.comm.broadcast(pointer(buf), pointer(buf), buf.size, self.nccl.NCCL_FLOAT32, root, self.stream)

    def Ssend(self, buf: Array, dest: int) -> None:
        self.comm.send(pointer(buf), buf.size, self.nccl.NCCL_FLOAT32, dest, self.stream)

    def Recv(self, buf: Array, source: int) -> None:
        self.comm.recv(pointer(buf), buf.size, self.nccl.NCCL_FLOAT32, source, self.stream)

    def Sendrecv(self, sendbuf: Array, dest: int, *, recvbuf: Array, source: int) -> None:
        self.nccl.groupStart()  # the calls of a group run at the same time, so neither waits for the other
        self.Ssend(sendbuf, dest)
        self.Recv(recvbuf, source)
        self.nccl.groupEnd()


def pointer(x: Array) -> int:
    """NCCL takes a bare address, and checks nothing."""
    assert x.dtype == np.float32 and x.flags.c_contiguous
    return int(x.data.ptr)
