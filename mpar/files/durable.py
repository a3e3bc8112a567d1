"""Writes that a crash or a full disk cannot leave half done under the final name."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename. With `sync`, both the bytes and the name are on the disk after."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with scratch.open("xb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(path)
        if sync:
            sync_folder(path.parent)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, sync: bool = True) -> None:
    with replacing(path, sync) as file:
        file.write(text.encode())
