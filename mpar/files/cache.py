"""Where mpar keeps what it can make again: prepared data and compiled kernels."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs.unix import Unix


def cache_folder() -> Path:
    folder = Unix("mpar").user_cache_path  # XDG's rule on every system
    if folder.is_absolute():  # a container's user may have no home at all
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    fallback = Path(tempfile.gettempdir()) / f"mpar-{os.getuid()}"  # homes are often read-only on compute nodes
    fallback.mkdir(mode=0o700, exist_ok=True)
    if fallback.lstat().st_uid != os.getuid():  # code is loaded from here
        raise PermissionError(f"{fallback} belongs to another user; set XDG_CACHE_HOME to a folder of your own")
    return fallback


@contextmanager
def locked_if_possible(path: Path, seconds: float = -1) -> Iterator[bool]:
    """Gives whether it has the lock. Some file systems have none, and a cache's lock only saves work."""
    from filelock import FileLock

    lock = FileLock(path, timeout=seconds)
    with suppress(OSError, NotImplementedError):  # filelock's Timeout is among the first
        lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()
