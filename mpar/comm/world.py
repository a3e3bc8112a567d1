"""All the ranks of a job: their device, their groups, and how they stop together."""

import sys
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

from mpar.comm.check import CallChecker
from mpar.comm.device import Device, choose_device
from mpar.comm.group import Group
from mpar.comm.monitor import Monitor
from mpar.config import HANG_TIMEOUT
from mpar.errors import MparError, describe

if TYPE_CHECKING:
    from mpar.comm.lifeline import Lifeline


class World:
    """Made by `mpar.connect()`. `World()` is one rank that never touches MPI.

    As a context manager it ends the whole job, with one message, if any rank leaves by an exception.
    """

    def __init__(self, comm: Any = None, local_rank: int = 0, crowded: bool = False) -> None:
        self.rank: int = comm.rank if comm else 0
        self.size: int = comm.size if comm else 1
        self.local_rank = local_rank
        self.monitor = Monitor(crowded)
        self.device = Device()
        self._comm = comm
        self._groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self._destructors: list[Callable[[], None]] = []  # of communicators, in the order made
        self._stream: Any = None
        self._lifeline: Lifeline | None = None
        if self.size > 1:
            from mpar.comm import lifeline

            self.monitor.alarm = self._lifeline = lifeline.Lifeline(comm.Dup(), self.monitor, HANG_TIMEOUT)
        self.host = self._host_group("world", tuple(range(self.size)))  # everyone, for NumPy arrays

    def configure(
        self, *, device: str = "auto", comm: str = "auto", hang_timeout: float = HANG_TIMEOUT, check: bool = False
    ) -> None:
        """Call this on all ranks, before making groups."""
        if self._lifeline:
            self._lifeline.timeout = hang_timeout
        if check:
            self.monitor.watchers.insert(0, CallChecker())
        self.device = choose_device(self.host, self.local_rank, device, comm)

    def group(self, ranks: Sequence[int] | None = None, name: str | None = None) -> Group:
        """The group of these world ranks (default: all), in this order. Its members make it together."""
        members = tuple(range(self.size) if ranks is None else map(int, ranks))
        name = name or ("world" if ranks is None else "group")
        if self.rank not in members or len(set(members)) != len(members) or not set(members) <= set(range(self.size)):
            raise ValueError(f"rank {self.rank} of {self.size} cannot join a group of ranks {list(members)}")
        if (name, members) not in self._groups:
            is_world = (name, members) == (self.host.name, self.host.ranks)
            host = self.host if is_world else self._host_group(name, members)
            self._groups[name, members] = self._device_group(host) if self.device.is_gpu and host.size > 1 else host
        return self._groups[name, members]

    def _host_group(self, name: str, ranks: tuple[int, ...]) -> Group:
        if len(ranks) == 1:
            return Group(name, ranks, 0, self.monitor)
        from mpar.comm.mpi import MpiTransport

        comm = self._comm.Create_group(self._comm.group.Incl(ranks))
        self._destructors.append(comm.Free)
        return Group(name, ranks, comm.rank, self.monitor, MpiTransport(comm))

    def _device_group(self, host: Group) -> Group:
        from mpar.comm.mpi import MpiTransport, StagedTransport

        assert isinstance(host.transport, MpiTransport)
        if self.device.transport == "staged":
            return Group(host.name, host.ranks, host.rank, self.monitor, StagedTransport(host.transport), host)
        from mpar.comm.nccl import NcclTransport

        self._stream = self._stream or self.device.xp.cuda.Stream(non_blocking=True)
        host.barrier(why="meet before NCCL starts, which has no deadline")
        nccl = NcclTransport(host.transport.comm, self._stream)
        self._destructors.append(nccl.comm.destroy)
        if self._lifeline:
            self._lifeline.before_abort.append(nccl.comm.abort)
        return Group(host.name, host.ranks, host.rank, self.monitor, nccl, host)

    def say(self, text: str) -> None:
        """Print once for the whole job."""
        if self.rank == 0:
            print(text, flush=True)

    def close(self) -> None:
        self.host.barrier(why="end the job")
        while self._destructors:  # destroying is collective, so all ranks do it in one order
            self._destructors.pop(0)()

    def __enter__(self) -> "World":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        elif self._lifeline is None:
            return
        elif isinstance(error, MparError) and error.everywhere:
            if self.rank == 0:
                print(f"mpar: {error}", file=sys.stderr, flush=True)
            self.close()
            raise SystemExit(error.status)
        elif isinstance(error, KeyboardInterrupt):
            self._lifeline.fail("mpar: interrupted", 130)
        elif isinstance(error, MparError | OSError):
            message, status = describe(error)
            self._lifeline.fail(f"mpar: rank {self.rank}: {message}", status)
        else:
            self._lifeline.fail(f"mpar: rank {self.rank} failed:\n{''.join(traceback.format_exception(error))}", 1)
