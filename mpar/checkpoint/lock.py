"""One job at a time writes to a folder.

Of the ranks that see a folder, the first locks the file `.lock` in it and writes the job's name there, and the
others find that name. So it does not matter whether the hosts share the folder or each has its own.

The lock is the kernel's, which lets go when the process dies. filelock is not used for it, because on a file
system without locks it leaves a marker instead, and a marker outlives its job.
"""

import fcntl
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from mpar.comm.group import Group
from mpar.comm.values import broadcast_json, together
from mpar.errors import UsageError
from mpar.files.durable import naming

LOCK_FILE = ".lock"
ATTEMPTS, RETRY_SECONDS = 10, 0.2  # the ranks of a job that has just been killed take a moment to die


class FolderLocks:
    """The locks of one job. All ranks of `group` enter it, take folders and leave it together."""

    def __init__(self, group: Group) -> None:
        self.group = group.host
        self.unlockable: set[Path] = set()  # folders whose file system has no locks
        self._held: list[tuple[Path, int]] = []
        name = f"process {os.getpid()} on {socket.gethostname()}, job {secrets.token_hex(4)}"
        self._name: str = broadcast_json(self.group, name, 0, why="name the owner of the folders")

    def take(self, *folders: Path) -> None:
        """Lock those that exist and can be written. Taking one again is harmless."""
        locks = [folder / LOCK_FILE for folder in folders if folder.is_dir() and os.access(folder, os.W_OK)]
        for attempts_left in reversed(range(ATTEMPTS)):
            with together(self.group, "try the folders' locks"):
                lost = [path for path in locks if not self._try(path)]
            owners = {path: _owner(path) for path in lost}
            rivals = {path: owner for path, owner in owners.items() if owner != self._name}
            with self.group.monitor.own_collectives.set_aside():
                if not self.group.all_reduce(len(rivals), why="count the folders that other jobs own"):
                    return
            if attempts_left:
                time.sleep(RETRY_SECONDS)
        with together(self.group, "refuse a folder that another job owns"):
            if rivals:
                path, owner = next(iter(rivals.items()))
                raise UsageError(
                    f"{path.parent} is in use by another job ({owner}). Wait for it to end, or choose another folder"
                )

    def _try(self, path: Path) -> bool:
        try:
            descriptor, is_writable = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), True
        except PermissionError:  # another user's
            try:
                descriptor, is_writable = os.open(path, os.O_RDONLY | os.O_NOFOLLOW), False
            except FileNotFoundError:  # another rank has just removed it
                return False
            except PermissionError:
                raise UsageError(f"{path} is another user's and unreadable; remove it if their job has ended") from None
        with ExitStack() as unless_held:
            unless_held.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(descriptor), path.stat()):  # its last owner has just removed it
                    return False
                if not is_writable:  # and stale. The next attempt makes one of this user's own
                    path.unlink()
                    return False
            except (BlockingIOError, FileNotFoundError):
                return False
            except OSError:  # file systems without locks give many different errors
                self.unlockable.add(path.parent)
            unless_held.pop_all()
        self._held.append((path, descriptor))
        if is_writable:
            with naming(path):
                os.ftruncate(descriptor, 0)
                os.write(descriptor, self._name.encode())
                os.fsync(descriptor)  # for the hosts that share the folder
        return True

    def __enter__(self) -> "FolderLocks":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self.group.barrier(why="finish writing before the folders are unlocked")
        while self._held:
            path, descriptor = self._held.pop()
            with suppress(OSError):
                path.unlink()
            os.close(descriptor)


def _owner(path: Path) -> str:
    try:
        return path.read_text(errors="replace")[:200]
    except OSError:
        return "which is just ending"
