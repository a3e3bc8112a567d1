"""Where mpar keeps what it can make again: prepared data and compiled kernels."""

import os
import tempfile
from pathlib import Path


def cache_folder() -> Path:
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpar"
        home.mkdir(parents=True, exist_ok=True)
        if os.access(home, os.W_OK):
            return home
    except (OSError, RuntimeError):  # a container's user may have no home at all
        pass
    fallback = Path(tempfile.gettempdir()) / f"mpar-{os.getuid()}"  # homes are often read-only on compute nodes
    fallback.mkdir(mode=0o700, exist_ok=True)
    if fallback.lstat().st_uid != os.getuid():  # code is loaded from here
        raise PermissionError(f"{fallback} belongs to another user; set XDG_CACHE_HOME to a folder of your own")
    return fallback
