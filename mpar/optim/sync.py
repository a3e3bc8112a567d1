"""The words sync_grad, sync_param and sync_moment: tp rank 0 imposes its copies on its peers.

They are for layers whose tp copies drift apart. mpar's own do not.
"""

from collections.abc import Collection, Sequence

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.optim.bucket import Bucket


def sync_gradients(buckets: Sequence[Bucket], tp: Group) -> None:
    for bucket in _with_tp_copies(buckets):
        _impose(bucket.own_grad, tp, "sync_grad")


def sync_after_update(buckets: Sequence[Bucket], tp: Group, what: Collection[str]) -> None:
    if "param" in what:
        for bucket in _with_tp_copies(buckets):
            _impose(bucket.own_data if bucket.data is None else bucket.data, tp, "sync_param")
            if bucket.has_master:
                _impose(bucket.master, tp, "sync_param: the master weights")
    if "moment" in what:
        for bucket in _with_tp_copies(buckets):
            for moment in bucket.state.values():
                _impose(moment, tp, "sync_moment")


def _with_tp_copies(buckets: Sequence[Bucket]) -> list[Bucket]:
    return [bucket for bucket in buckets if "tp" in bucket.copies.axes]


def _impose(x: Array, tp: Group, why: str) -> None:
    """An offloaded optimizer's state is on the host."""
    group = tp.host if isinstance(x, np.ndarray) else tp
    if x.size:
        group.broadcast(x, 0, why=why)
