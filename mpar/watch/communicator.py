"""A subclass of mpi4py's communicator, over the same handle. Any method that it does not replace works as ever."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from mpi4py import MPI

from mpar.comm.group import Group
from mpar.comm.monitor import Monitor
from mpar.comm.mpi import MpiTransport
from mpar.comm.operands import refuse
from mpar.comm.record import Call
from mpar.watch.calls import Calls
from mpar.watch.methods import MAKERS, UNSEEN_RECEIVES, UNSEEN_SENDS, Method, watched_methods

# Under `check`. MPI may buffer a small message, which hides a deadlock until the messages grow.
SYNCHRONOUS = {"Send": "Ssend", "send": "ssend"}


class Communicators:
    """Those that one world watches. `everyone` is the world's own communicator."""

    def __init__(self, everyone: MPI.Intracomm, monitor: Monitor, is_checked: bool) -> None:
        self.everyone = everyone
        self.monitor = monitor
        self.is_checked = is_checked
        self._made: Counter[tuple[int, ...]] = Counter()  # by their members, who therefore count alike

    def watch(self, comm: Any, name: str | None = None) -> Any:
        if not isinstance(comm, MPI.Intracomm) or not comm:
            refuse("watch needs an mpi4py intracommunicator, such as MPI.COMM_WORLD")
        if already := getattr(comm, "_calls", None):
            if name:
                already.rename(name)
            return comm
        ranks = tuple(comm.group.Translate_ranks(None, self.everyone.group))
        if MPI.UNDEFINED in ranks:
            refuse("this communicator has processes that are not in the world")
        self._made[ranks] += 1
        unconnected = Group(name or comm.Get_name() or "comm", ranks, comm.rank, self.monitor)
        with self.monitor.blocking(Call("connect", unconnected, "watch the communicator")):
            duplicate = MPI.Intracomm(comm).Dup()
            group = Group(unconnected.name, ranks, comm.rank, self.monitor, MpiTransport(duplicate))
            group.identity += f" {self._made[ranks]}"
            calls = Calls(MPI.Intracomm(comm), group, self.is_checked)
        base = next(
            kind for kind in (MPI.Cartcomm, MPI.Graphcomm, MPI.Distgraphcomm, MPI.Intracomm) if isinstance(comm, kind)
        )
        watched = _subclass(base)(comm)
        watched._calls, watched._communicators = calls, self
        return watched


def before_finalize(action: Callable[[], None]) -> None:
    """MPI_Finalize first deletes the attributes of COMM_SELF, while every call still works."""
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: action())
    MPI.COMM_SELF.Set_attr(key, True)


@cache
def _subclass(base: type) -> type:
    """mpi4py makes some results of its caller's class. Those have no `_calls`, and are not watched."""
    members: dict[str, Any] = {"_calls": None}
    members |= {method.name: _watching(base, method) for method in watched_methods()}
    members |= {name: _making(base, name) for name in MAKERS if hasattr(base, name)}
    members |= {name: _freeing(base, name) for name in ("Free", "free")}
    members |= {name: _unseen(base, name) for name in (*UNSEEN_SENDS, *UNSEEN_RECEIVES)}
    members["Set_name"] = _naming
    return type(f"Watched{base.__name__}", (base,), members)


def _watching(base: type, method: Method) -> Callable[..., Any]:
    original = getattr(base, method.name)
    signature = inspect.signature(original)

    def call(comm: Any, *positional: Any, **keywords: Any) -> Any:
        calls: Calls | None = comm._calls
        if not calls:
            return original(comm, *positional, **keywords)
        bound = signature.bind(comm, *positional, **keywords)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        peers = [arguments[name] for name in ("root", "dest", "source") if name in arguments]
        if any(peer not in range(comm.size) and peer not in (MPI.ANY_SOURCE, MPI.PROC_NULL) for peer in peers):
            return original(comm, **arguments)  # for MPI's own error
        for name in arguments.keys() & {"root", "dest", "source", "tag", "sendtag", "recvtag"}:
            arguments[name] = int(arguments[name])  # it may be NumPy's
        real = getattr(base, SYNCHRONOUS.get(method.name, method.name)) if calls.is_checked else original
        watch = calls.message if method.kind == "exchange" else calls.collective
        return watch(method, arguments, lambda **changes: real(comm, **arguments | changes))

    call.__doc__ = original.__doc__
    return call


def _making(base: type, name: str) -> Callable[..., Any]:
    original = getattr(base, name)

    def make(comm: Any, *positional: Any, **keywords: Any) -> Any:
        calls: Calls | None = comm._calls
        if not calls:
            return original(comm, *positional, **keywords)
        if name == "Create_group":  # only the new group's members call this one
            made = original(comm, *positional, **keywords)
        else:
            step = Method(name, "barrier", is_blocking=True)
            made = calls.collective(step, {}, lambda: original(comm, *positional, **keywords))
        return comm._communicators.watch(made, f"{calls.group.name}.{name}") if made else made

    make.__doc__ = original.__doc__
    return make


def _freeing(base: type, name: str) -> Callable[[Any], None]:
    def free(comm: Any) -> None:
        getattr(base, name)(comm)
        if comm._calls and not comm:
            comm._calls.free()
            comm._calls = None

    return free


def _unseen(base: type, name: str) -> Callable[..., Any]:
    def call(comm: Any, *positional: Any, **keywords: Any) -> Any:
        types = comm._calls.types if comm._calls else None
        if types and name in UNSEEN_SENDS:
            types.fall_silent()
        elif types:
            types.lose_track()
        return getattr(base, name)(comm, *positional, **keywords)

    return call


def _naming(comm: Any, name: str) -> None:
    MPI.Comm.Set_name(comm, name)
    if comm._calls:
        comm._calls.rename(name)
