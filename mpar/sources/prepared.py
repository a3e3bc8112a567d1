"""Preparing data once. Large results go to a cache folder, from which all ranks and later jobs map them."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from mpar.arrays import Array, raw_bytes
from mpar.comm.activity import file_work
from mpar.files.cache import cache_folder
from mpar.files.durable import replacing, write_text
from mpar.terminal.progress import progress

CACHE_FROM_BYTES = 4 * 2**20  # smaller inputs are prepared in memory, by each rank
VERSION = 2  # of what builders write, and of the record

# A builder yields (column, values) to append, and reports the bytes of input it has got through.
Builder: TypeAlias = Callable[[Callable[[int], object]], Iterator[tuple[str, Array]]]


class Prepared(NamedTuple):
    columns: dict[str, Array]
    fingerprint: str


def prepare(paths: Sequence[Path], settings: Any, dtypes: Mapping[str, str], build: Builder) -> Prepared:
    """Columns of the given types, built from `paths`. `settings` is all else that the result depends on."""
    total = sum(path.stat().st_size for path in paths)
    if total < CACHE_FROM_BYTES:
        buffers = {column: io.BytesIO() for column in dtypes}
        fingerprint = _write(build(lambda done: None), buffers, dtypes)
        return Prepared({c: np.frombuffer(buffer.getvalue(), dtypes[c]) for c, buffer in buffers.items()}, fingerprint)

    inputs = [(str(path.resolve()), *_stamp(path)) for path in paths]
    stem = cache_folder() / hashlib.sha256(json.dumps([VERSION, inputs, settings]).encode()).hexdigest()[:32]
    record, files = stem.with_suffix(".json"), {column: stem.with_suffix(f".{column}") for column in dtypes}
    drafts = f".{stem.name}.*.partial"

    from filelock import FileLock

    lock = FileLock(stem.with_suffix(".lock"))  # the first to get here builds, and the others find it done
    with file_work.awaiting(f"another process to prepare {paths[0].name}", stem.parent, drafts):
        lock.acquire()
    with ExitStack() as held:
        held.callback(lock.release)
        fingerprint = _recorded_fingerprint(record, files)
        if not fingerprint:
            for leftover in stem.parent.glob(drafts):
                leftover.unlink()
            with ExitStack() as stack:
                outputs = {column: stack.enter_context(replacing(path)) for column, path in files.items()}
                advance = stack.enter_context(progress(f"preparing {paths[0].name}", total))
                fingerprint = _write(build(advance), outputs, dtypes)
            write_text(
                record, json.dumps({"fingerprint": fingerprint, "seal": _seal(fingerprint, files), "inputs": inputs})
            )
    columns = {
        c: np.memmap(p, dtypes[c], "r") if p.stat().st_size else np.empty(0, dtypes[c]) for c, p in files.items()
    }
    return Prepared(columns, fingerprint)


def _stamp(path: Path) -> tuple[int, int, int]:
    """What changes whenever a file is written to."""
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _seal(fingerprint: str, files: Mapping[str, Path]) -> str:
    return hashlib.sha256(json.dumps([fingerprint, [_stamp(path) for path in files.values()]]).encode()).hexdigest()


def _recorded_fingerprint(record: Path, files: Mapping[str, Path]) -> str:
    """Empty unless the record and its files are all as they were written."""
    try:
        found = json.loads(record.read_bytes())
        return str(found["fingerprint"]) if found["seal"] == _seal(found["fingerprint"], files) else ""
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _write(pieces: Iterator[tuple[str, Array]], outputs: Mapping[str, BinaryIO], dtypes: Mapping[str, str]) -> str:
    digests = {column: hashlib.sha256() for column in dtypes}
    for column, values in pieces:
        data = raw_bytes(values.astype(dtypes[column], copy=False))
        outputs[column].write(data)
        digests[column].update(data)
    return hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest()
