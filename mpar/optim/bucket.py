"""A bucket's arrays. Parameters and their gradients are views of its two flat buffers.

    data     [ a a a . | b b . . | c c c c ]     the weights; under ZeRO-3, only while their unit runs
    grad     [ a a a . | b b . . | c c c c ]     under ZeRO-2 and ZeRO-3, only during their unit's backward
    owned              [ b b . . ]               own_data, own_grad, Adam's moments, and any master weights

While a whole buffer lasts for good, its owned stretch is a view of it. Otherwise that stretch is an array of its own.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mpar.arrays import Array, DType, assign, to_host
from mpar.comm.axes import Axes
from mpar.layout.blocks import Shard
from mpar.layout.buckets import BucketLayout, group_by_size
from mpar.nn import Parameter
from mpar.ops import Ops
from mpar.ops.adamw import AdamStep

MOMENTS = ("exp_avg", "exp_avg_sq")
WAVE_BYTES = 2**24


class Bucket:
    """`ops` computes the model and `update_ops` the update; they differ when the optimizer is offloaded."""

    def __init__(
        self,
        layout: BucketLayout,
        parameters: Mapping[str, Parameter],
        axes: Axes,
        ops: Ops,
        update_ops: Ops,
        grad_dtype: DType,
    ) -> None:
        self.layout, self.sharing, self.at = layout, layout.sharing, axes.at
        self.ops, self.update_ops, self.grad_dtype = ops, update_ops, grad_dtype
        self.parameters = [parameters[spec.name] for spec in layout.specs]
        for parameter in self.parameters:
            parameter.allocate_grad = self.allocate_grad
        self.is_first_copy = self.sharing.is_first_copy(self.at)
        self.owned = layout.owned(self.at)
        self.sharding = axes.among("sharding", self.sharing.along("sharding", self.at))  # those that share it out

        self.data: Array = None
        self.grad: Array = None
        self.own_grad: Array = None
        if layout.zero < 3:
            self.set_data(ops.xp.zeros(layout.size, ops.dtype))
            self.own_data = self.own(self.data)
        else:
            self.own_data = ops.xp.zeros(len(self.owned), ops.dtype)

        # Optimizer state exists only for the owned stretch. That is all ZeRO-1 is.
        self.state = {name: update_ops.xp.zeros(len(self.owned), ops.wide_dtype) for name in MOMENTS}
        # The update needs its own copy of the weights if they are 16-bit, or lie on another device.
        self.has_master = ops.dtype != ops.wide_dtype or update_ops is not ops
        self.master = update_ops.xp.zeros(len(self.owned), ops.wide_dtype) if self.has_master else self.own_data

    def own(self, flat: Array) -> Array:
        return flat[self.owned.start : self.owned.stop]

    @property
    def lasting_data(self) -> Array:
        """The weights that this rank has between steps."""
        return self.data if self.layout.zero < 3 else self.own_data

    @property
    def lasting_grad(self) -> Array:
        """The gradients that this rank has between micro-batches."""
        return self.grad if self.layout.zero == 1 else self.own_grad

    def set_data(self, flat: Array) -> None:
        """None lets go of the whole buffer."""
        self.data = flat
        for parameter, view in self._views(flat):
            parameter.data = view

    def set_grad(self, flat: Array) -> None:
        self.grad = flat
        for parameter, view in self._views(flat):
            parameter.grad = view

    def allocate_grad(self) -> None:
        self.allocate_lasting_grad()
        if self.grad is None:
            self.set_grad(self.ops.xp.zeros(self.layout.size, self.grad_dtype))

    def allocate_lasting_grad(self) -> None:
        if self.own_grad is not None:
            return
        if self.layout.zero == 1:
            self.set_grad(self.ops.xp.zeros(self.layout.size, self.grad_dtype))
            self.own_grad = self.own(self.grad)
        else:
            self.own_grad = self.ops.xp.zeros(len(self.owned), self.grad_dtype)

    def clear_grad(self, release: bool) -> None:
        if release:
            self.set_grad(None)
            self.own_grad = None
        else:
            self.lasting_grad.fill(0)

    def update(self, step: AdamStep) -> None:
        """AdamW on the owned stretch."""
        grad = to_host(self.own_grad) if self.update_ops.xp is np else self.own_grad
        exp_avg, exp_avg_sq = self.state.values()
        if self.has_master:
            self.update_ops.adamw_and_round(self.master, grad, exp_avg, exp_avg_sq, step, self.own_data)
        else:
            self.update_ops.adamw(self.own_data, grad, exp_avg, exp_avg_sq, step)

    def round_master(self) -> None:
        """Make the owned weights the rounded master weights."""
        if self.has_master:
            assign(self.own_data, self.master.astype(self.ops.dtype, copy=False))

    def shards(self, what: str, prefix: str = "") -> list[Shard]:
        """Views, by checkpoint name. "data" is `lasting_data`; "weights", "master", "grad" and a moment are owned."""
        stretch = self.owned
        if what == "data" and self.layout.zero < 3:
            flat, stretch = self.data, range(self.layout.size)
        elif what in ("data", "weights"):
            flat = self.own_data
        elif what == "grad":
            flat = self.own_grad
        elif what == "master":
            flat = self.master
        else:
            flat = self.state[what]
        return [piece.shard(flat, prefix) for piece in self.layout.pieces(self.at, stretch)]

    def _views(self, flat: Array) -> Iterator[tuple[Parameter, Array]]:
        for parameter, offset in zip(self.parameters, self.layout.offsets, strict=False):
            if flat is None:
                yield parameter, None
            else:
                yield parameter, flat[offset : offset + math.prod(parameter.shape)].reshape(parameter.shape)


def waves(buckets: Sequence[Bucket]) -> list[list[Bucket]]:
    """Runs of buckets whose calls are in flight together. Small ones then share one latency.

    A wave is bounded because MPI needs scratch for each call. Spread experts, which differ from one rank to
    the next, go by themselves, so that all ranks make their shared calls in one order.
    """
    sizes = [bucket.layout.size * bucket.ops.dtype.itemsize for bucket in buckets]
    runs = group_by_size(sizes, [bucket.sharing.spread for bucket in buckets], WAVE_BYTES)
    return [[buckets[index] for index in run] for run in runs]
