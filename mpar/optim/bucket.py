"""A bucket's arrays. Parameters and their gradients are views of its two flat buffers.

data     [ a a a . | b b . . | c c c c ]     the weights, on every sharding rank
grad     [ a a a . | b b . . | c c c c ]
state              [ b b . . ]               Adam's moments, and any master weights, for the owned stretch alone
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mpar.arrays import Array, DType, assign, to_host
from mpar.layout.blocks import Shard
from mpar.layout.buckets import BucketLayout, group_by_size
from mpar.layout.params import PerAxis
from mpar.nn import Parameter
from mpar.ops import Ops

MOMENTS = ("exp_avg", "exp_avg_sq")
WAVE_BYTES = 2**24


class Bucket:
    """`ops` computes the model and `update_ops` the update; they differ when the optimizer is offloaded."""

    def __init__(
        self,
        layout: BucketLayout,
        parameters: Mapping[str, Parameter],
        at: PerAxis,
        ops: Ops,
        update_ops: Ops,
        grad_dtype: DType,
    ) -> None:
        self.layout, self.sharing, self.at = layout, layout.sharing, at
        self.ops, self.update_ops, self.grad_dtype = ops, update_ops, grad_dtype
        self.parameters = [parameters[spec.name] for spec in layout.specs]
        self.is_first_copy = self.sharing.is_first_copy(at)
        self.owned = layout.owned(at["sharding"])

        self.data = ops.xp.zeros(layout.size, ops.dtype)
        self.grad: Array = None
        for parameter, view in self._views(self.data):
            parameter.data = view

        # Optimizer state exists only for the owned stretch. That is all ZeRO-1 is.
        self.state = {name: update_ops.xp.zeros(len(self.owned), ops.wide_dtype) for name in MOMENTS}
        # The update needs its own copy of the weights if they are 16-bit, or lie on another device.
        self.has_master = ops.dtype != ops.wide_dtype or update_ops is not ops
        self.master = update_ops.xp.zeros(len(self.owned), ops.wide_dtype) if self.has_master else self.own(self.data)

    def own(self, flat: Array) -> Array:
        return flat[self.owned.start : self.owned.stop]

    def allocate_grad(self) -> None:
        if self.grad is None:
            self.grad = self.ops.xp.zeros(self.layout.size, self.grad_dtype)
            for parameter, view in self._views(self.grad):
                parameter.grad = view

    def clear_grad(self, release: bool) -> None:
        if not release:
            self.grad.fill(0)
            return
        self.grad = None
        for parameter in self.parameters:
            parameter.grad = None

    def grad_for_update(self) -> Array:
        grad = self.own(self.grad)
        return to_host(grad) if self.update_ops.xp is np else grad

    def round_master(self) -> None:
        """Make the owned weights the rounded master weights."""
        if self.has_master:
            assign(self.own(self.data), self.master.astype(self.data.dtype, copy=False))

    def shards(self, what: str, prefix: str = "") -> list[Shard]:
        """Views, by checkpoint name. "data" is all the weights; "weights", "master", "grad" and a moment are owned."""
        stretch = self.owned
        if what == "data":
            flat, stretch = self.data, range(self.layout.size)
        elif what == "weights":
            flat = self.own(self.data)
        elif what == "grad":
            flat = self.own(self.grad)
        elif what == "master":
            flat = self.master
        else:
            flat = self.state[what]
        return [piece.shard(flat, prefix) for piece in self.layout.pieces(self.at, stretch)]

    def _views(self, flat: Array) -> Iterator[tuple[Parameter, Array]]:
        for parameter, offset in zip(self.parameters, self.layout.offsets, strict=False):
            yield parameter, flat[offset : offset + math.prod(parameter.shape)].reshape(parameter.shape)


def waves(buckets: Sequence[Bucket]) -> list[list[Bucket]]:
    """Runs of buckets whose calls are in flight together. Small ones then share one latency.

    A wave is bounded because MPI needs scratch for each call. Spread experts, which differ from one rank to
    the next, go by themselves, so that all ranks make their shared calls in one order.
    """
    sizes = [bucket.data.nbytes for bucket in buckets]
    runs = group_by_size(sizes, [bucket.sharing.spread for bucket in buckets], WAVE_BYTES)
    return [[buckets[index] for index in run] for run in runs]
