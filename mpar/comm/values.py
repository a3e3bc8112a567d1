"""Collectives on small Python values, and agreeing on failure. They travel as JSON, on the host."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.errors import MparError, UsageError, describe


def _encoded(value: Any) -> Array:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def all_gather_json(group: Group, value: Any, *, why: str) -> list[Any]:
    text = _encoded(value)
    with group.monitor.own_collectives.set_aside():
        sizes = group.host.all_gather(np.array([text.size]), why=why)
        texts = np.zeros((group.size, sizes.max()), np.uint8)
        texts[group.rank, : text.size] = text
        group.host.start_all_gather(texts, why=why).wait()
    return [json.loads(row[:size].tobytes()) for row, size in zip(texts, sizes, strict=True)]


def all_to_all_json(group: Group, values: Sequence[Any], *, why: str) -> list[Any]:
    """Give values[i] to rank i, and return what each rank had for this one."""
    texts = [_encoded(value) for value in values]
    sizes = [text.size for text in texts]
    with group.monitor.own_collectives.set_aside():
        coming = group.host.all_to_all(np.array(sizes), why=why).tolist()
        joined = group.host.all_to_all(np.concatenate(texts), why=why, send_rows=sizes, recv_rows=coming)
    return [json.loads(text.tobytes()) for text in np.split(joined, np.cumsum(coming)[:-1])]


def broadcast_json(group: Group, value: Any, root: int, *, why: str) -> Any:
    text = _encoded(value if group.rank == root else None)
    with group.monitor.own_collectives.set_aside():
        size = group.host.broadcast(np.array([text.size]), root, why=why)[0]
        return json.loads(group.host.broadcast(np.resize(text, size), root, why=why).tobytes())


@contextmanager
def together(group: Group, why: str) -> Iterator[None]:
    """Run a block that makes no calls. If it fails in an expected way on any rank, it fails on all."""
    failure = None
    try:
        yield
    except (MparError, OSError) as error:
        failure = describe(error)
    with group.monitor.own_collectives.set_aside():
        if not group.host.all_reduce(np.array([failure is not None], np.int32), op="max", why=why)[0]:
            return
    failures = {rank: found for rank, found in enumerate(all_gather_json(group, failure, why=why)) if found}
    rank, (message, status) = min(failures.items())
    where = f"rank {group.ranks[rank]}: " if len(failures) < group.size else ""
    kind = UsageError if status == UsageError.status else MparError
    raise kind(where + message, everywhere=group.name == "world")
