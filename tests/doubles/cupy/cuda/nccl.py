"""NCCL over synchronous MPI: bare pointers and counts, no tags, no buffering, and NCCL's rules enforced.

DOUBLE_NCCL plants a fault. "absent" is a missing library, and "garbles" changes the data. On rank 1, "fails" is an
asynchronous error, and "init hangs", "call hangs" and "destroy hangs" block for ever. With "abort hangs", an abort
returns only once all of the rank's communicators are being aborted.
"""

import importlib
import itertools
import os
import struct
import time
import weakref

import ml_dtypes
import numpy as np

from cupy._device import state
from cupy.cuda import streams


class _Lazily:
    """Importing NCCL needs no MPI."""

    def __getattr__(self, name):
        return getattr(importlib.import_module("mpi4py.MPI"), name)


MPI = _Lazily()
available = os.environ.get("DOUBLE_NCCL") != "absent"

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
_TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
_OPS = {NCCL_SUM: np.add, NCCL_MAX: np.maximum, NCCL_MIN: np.minimum}
_serial = itertools.count(1)
_group = None
_live = set()


def _planted(fault):
    return os.environ.get("DOUBLE_NCCL") == fault and MPI.COMM_WORLD.rank == 1


def _block_if(fault):
    while _planted(fault):
        time.sleep(3600)


class NcclError(RuntimeError):
    pass


def get_version():
    return 22809


def get_unique_id():
    return struct.pack("<qq", MPI.COMM_WORLD.rank, next(_serial)).ljust(128, b"\0")


def groupStart():
    global _group
    assert _group is None
    _group = []


def groupEnd():
    global _group
    calls, _group = _group, None
    if calls:
        assert len({call[0] for call in calls}) == 1
        calls[0][0]._exchange([call[1:] for call in calls])


def _wait(requests):
    while not MPI.Request.Testall(requests):
        time.sleep(1e-4)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        assert type(commId) is bytes and len(commId) == 128 and state.device is not None
        _block_if("init hangs")
        _live.add(self)
        world, (root, tag) = MPI.COMM_WORLD, struct.unpack_from("<qq", commId)
        gpu = (os.environ.get("NCCL_HOSTID"), state.device)
        if rank == 0:
            members = sorted([(0, root, gpu), *(world.recv(tag=tag) for _ in range(ndev - 1))])
            for _, other, _ in members[1:]:
                world.send(members, other, tag=10000 + tag)
        else:
            world.send((rank, world.rank, gpu), root, tag=tag)
            members = world.recv(source=root, tag=10000 + tag)
        if len({gpu for _, _, gpu in members}) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: Duplicate GPU detected")
        self._comm = world.Create_group(world.group.Incl([other for _, other, _ in members]))

    def _memory(self, pointer, count, datatype, stream, written):
        _block_if("call hangs")
        assert self._comm is not None, "the communicator has been destroyed"
        if type(stream) is not int or type(count) is not int:
            raise TypeError("an integer is required")
        if count < 0:
            raise OverflowError("can't convert negative value to size_t")
        array = state.memory(pointer, count, _TYPES[datatype])
        if stream:
            side = streams[stream]
            assert side.has_seen == state.work, "the side stream has not waited for the compute stream"
            side.operations += 1
            owner = weakref.ref(state.owner(pointer, array.nbytes))
            state.in_use.append((side, side.operations, pointer, pointer + array.nbytes, written, owner))
        return array

    def _everyone(self, call, array):
        """Each rank's array, once all are known to be making the same call."""
        notes = np.zeros((self._comm.size, 64), np.uint8)
        notes[self._comm.rank] = list(repr((*call, array.size, array.dtype.name)).encode().ljust(64))
        _wait([self._comm.Iallgather(MPI.IN_PLACE, notes)])
        assert (notes == notes[0]).all(), f"mismatched collectives: {[note.tobytes() for note in notes]}"
        arrays = np.empty((self._comm.size, array.size), array.dtype)
        _wait([self._comm.Iallgather(array.view(np.uint8), arrays.view(np.uint8))])
        return arrays + 1 if os.environ.get("DOUBLE_NCCL") == "garbles" else arrays

    def _buffers(self, send, recv, datatype, stream, in_place_offset=0):
        """Each is (pointer, count). They may overlap only in NCCL's in-place arrangement."""
        source, target = self._memory(*send, datatype, stream, False), self._memory(*recv, datatype, stream, True)
        if np.shares_memory(source, target):
            assert recv[0] - send[0] == in_place_offset * source.itemsize, "overlapping buffers that are not in place"
        return source, target

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        source, target = self._buffers((sendbuf, count), (recvbuf, count), datatype, stream)
        target[:] = _OPS[op].reduce(self._everyone(("allReduce", op), source), dtype=source.dtype.type)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        source, target = self._buffers((sendbuf, count), (recvbuf, count), datatype, stream)
        arrays = self._everyone(("reduce", op, root), source)
        if self._comm.rank == root:
            target[:] = _OPS[op].reduce(arrays, dtype=source.dtype.type)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        source, target = self._buffers((sendbuff, count), (recvbuff, count), datatype, stream)
        target[:] = self._everyone(("broadcast", root), source)[root]

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        size, rank = self._comm.size, self._comm.rank
        source, target = self._buffers(
            (sendbuf, size * recvcount), (recvbuf, recvcount), datatype, stream, rank * recvcount
        )
        total = _OPS[op].reduce(self._everyone(("reduceScatter", op), source), dtype=source.dtype.type)
        target[:] = total.reshape(size, -1)[rank]

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        size, rank = self._comm.size, self._comm.rank
        source, target = self._buffers((sendbuf, count), (recvbuf, size * count), datatype, stream, -rank * count)
        target[:] = self._everyone(("allGather",), source).ravel()

    def send(self, sendbuf, count, datatype, peer, stream):
        self._post("send", peer, self._memory(sendbuf, count, datatype, stream, False))

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._post("recv", peer, self._memory(recvbuf, count, datatype, stream, True))

    def _post(self, *call):
        if _group is None:
            self._exchange([call])
        else:
            _group.append((self, *call))

    def _exchange(self, calls):
        """What a group has for a peer must be the mirror image of what that peer's group has for this rank."""

        def listing(kind, peer):
            return [(array.size, array.dtype.num) for k, p, array in calls if (k, p) == (kind, peer)]

        peers, comm = sorted({peer for _, peer, _ in calls}), self._comm
        mine = [np.array([hash(tuple(listing(kind, p))) for kind in ("send", "recv")]) for p in peers]
        theirs = [np.zeros(2, int) for _ in peers]
        _wait([*map(comm.Issend, mine, peers), *map(comm.Irecv, theirs, peers)])
        assert all((a == b[::-1]).all() for a, b in zip(mine, theirs, strict=True)), "sends and receives do not mirror"
        _wait([(comm.Issend if kind == "send" else comm.Irecv)(a.view(np.uint8), peer) for kind, peer, a in calls])

    def check_async_error(self):
        if _planted("fails"):
            raise NcclError("NCCL_ERROR_REMOTE_ERROR: remote process exited or there was a network error")

    def destroy(self):
        _block_if("destroy hangs")
        _live.remove(self)
        _wait([self._comm.Ibarrier()])  # collective, so ranks that destroy in different orders hang
        self._comm.Free()
        self._comm = None

    def abort(self):
        _live.discard(self)
        while _live and os.environ.get("DOUBLE_NCCL") == "abort hangs":
            time.sleep(0.01)
        os.write(1, b"double: communicator aborted\n")
        self._comm = None


if not available:
    del NcclCommunicator
