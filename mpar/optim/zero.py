"""AdamW under ZeRO: each sharding rank updates what it owns, and then sends the new weights to the others.

After backward, a step calls `reduce`, `grad_norm`, `update` and `clear_grads`, in that order. What ZeRO-2 and
ZeRO-3 add happens during forward and backward, around each unit: see optim/zero1.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpar.arrays import DType, widened
from mpar.comm.axes import Axes
from mpar.errors import UsageError
from mpar.layout import BUCKET_BYTES
from mpar.layout.blocks import Shard
from mpar.layout.buckets import BucketLayout
from mpar.nn import Layer, Parameter, Sequential
from mpar.ops import Ops
from mpar.ops.adamw import AdamStep, power
from mpar.optim.bucket import MOMENTS, Bucket
from mpar.optim.overlap import OverlappingReducer
from mpar.optim.own_loop import plan_for_model
from mpar.optim.reducer import Reducer
from mpar.optim.sync import sync_after_update, sync_gradients
from mpar.optim.weights import Weights, fill
from mpar.optim.zero1 import Zero1
from mpar.optim.zero2 import Zero2, Zero2Bucket
from mpar.optim.zero3 import Zero3, Zero3Bucket

CLIP_EPSILON = 1e-6  # PyTorch's
# By the number of --zero.
BUCKETS = {1: Bucket, 2: Zero2Bucket, 3: Zero3Bucket}
POLICIES = {1: Zero1, 2: Zero2, 3: Zero3}


@dataclass(frozen=True)
class OptimizerOptions:
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 0.0  # 0: no clipping
    master_grad: bool = False  # accumulate and reduce 16-bit gradients in float32
    offload: bool = False
    overlap: bool = False
    release_grads: bool = False
    sync: frozenset[str] = frozenset()  # of "grad", "param" and "moment": what tp rank 0 imposes on its peers
    clip_epsilon: float = CLIP_EPSILON

    def grad_dtype(self, dtype: DType) -> DType:
        return widened(dtype) if self.master_grad else dtype


def clip_factor(norm: float, limit: float, epsilon: float) -> float:
    return limit / (norm + epsilon) if limit and norm + epsilon > limit else 1.0


class ZeroAdamW:
    """Allocates the parameters of `layers`. `total_size` counts the elements of the whole model."""

    def __init__(
        self,
        layers: Sequence[Layer],
        layouts: Sequence[BucketLayout],
        total_size: int,
        axes: Axes,
        ops: Ops,
        options: OptimizerOptions,
    ) -> None:
        self.axes, self.ops, self.options, self.total_size = axes, ops, options, total_size
        update_ops = ops.on_host() if options.offload else ops
        parameters = _by_name(Sequential(*layers).parameters(), layouts)
        grad_dtype = options.grad_dtype(ops.dtype)
        self.buckets = [
            BUCKETS[layout.zero](layout, parameters, axes, ops, update_ops, grad_dtype) for layout in layouts
        ]
        self.reducer = (OverlappingReducer if options.overlap else Reducer)(self.buckets, layers, axes)
        zero = max((layout.zero for layout in layouts), default=1)
        self.policy = POLICIES[zero](self.reducer)
        self.updates = 0  # Adam's t, which a skipped step does not advance

    def allocate_grads(self) -> None:
        """Backward would do this too. But a GPU's pool would then cut them out of blocks that forward needs again."""
        if not self.options.release_grads:
            for bucket in self.buckets:
                bucket.allocate_for_step()

    def reduce(self) -> None:
        self.reducer.finish()
        if "grad" in self.options.sync:
            sync_gradients(self.buckets, self.axes.tp)

    def grad_norm(self) -> float:
        """The norm of the whole gradient. It is the same on every rank, and not finite if any value is not."""
        ops, world = self.ops, self.axes.world
        counted = [bucket.own_grad for bucket in self.buckets if bucket.is_first_copy]
        partial = ops.partial_squares(counted, world, self.total_size)
        if ops.dtype == np.float16:
            # A copy must not count, but its overflow must stop every rank: 0 x infinity is NaN.
            copies = [bucket.own_grad for bucket in self.buckets if not bucket.is_first_copy]
            partial += 0 * ops.partial_squares(copies, world, self.total_size)
        total = ops.collapse(world.all_reduce(partial, why="sum the squared gradient norm"))
        return math.sqrt(world.read(total)[0])

    def update(self, learning_rate: float, norm: float, grad_scale: float = 1.0) -> None:
        """The gradients are `grad_scale` times too large; `norm` is their true norm."""
        options, span = self.options, self.axes.world.monitor.span
        self.updates += 1
        clip = clip_factor(norm, options.max_grad_norm, options.clip_epsilon)
        adam = AdamStep(
            grad_factor=clip / grad_scale,
            keep=1.0,
            beta1=options.beta1,
            beta2=options.beta2,
            step_size=learning_rate / (1 - power(options.beta1, self.updates)),
            root_correction=math.sqrt(1 - power(options.beta2, self.updates)),
            eps=options.eps,
        )
        with_decay = adam._replace(keep=1 - learning_rate * options.weight_decay)
        with span("optimizer/adamw"):
            for bucket in self.buckets:
                if bucket.owned:
                    bucket.update(with_decay if bucket.layout.decays else adam)
        with span("optimizer/publish"):
            self._publish_weights()
        if options.sync:
            sync_after_update(self.buckets, self.axes.tp, options.sync)

    def publish(self) -> None:
        """Bring every rank's weights up to date from their owners' master weights."""
        for bucket in self.buckets:
            bucket.round_master()
        self._publish_weights()

    def _publish_weights(self) -> None:
        for bucket in self.buckets:
            bucket.publish()

    def clear_grads(self) -> None:
        for bucket in self.buckets:
            if self.options.release_grads:
                bucket.release_grad()
            else:
                bucket.clear_grad()

    # The state, for loading, saving and looking at.

    def load_weights(self, weights: Weights) -> None:
        """Each rank takes only what it will update, and sends that to its sharding group."""
        fill(self.shards("master"), weights)
        self.publish()

    def shards(self, what: str, prefix: str = "", *, once: bool = False) -> list[Shard]:
        """See `Bucket.shards`. With `once`, copies are left out, so the job holds each owned element once."""
        buckets = [bucket for bucket in self.buckets if bucket.is_first_copy or not once]
        return [shard for bucket in buckets for shard in bucket.shards(what, prefix)]

    def state(self, weight_prefix: str = "", *, once: bool = False) -> list[Shard]:
        """What this rank updates: its master weights, and its moments under their own prefixes."""
        shards = self.shards("master", weight_prefix, once=once)
        for moment in MOMENTS:
            shards += self.shards(moment, f"{moment}/", once=once)
        return shards

    @classmethod
    def for_model(
        cls, model: Layer, axes: Axes, ops: Ops, options: OptimizerOptions, bucket_bytes: int = BUCKET_BYTES
    ) -> "ZeroAdamW":
        """For a training loop of one's own: ZeRO-1 V2, for a model that is not cut into stages."""
        layouts, total_size = plan_for_model(model, axes, ops.dtype.itemsize, bucket_bytes)
        return cls([model], layouts, total_size, axes, ops, options)


def _by_name(parameters: Sequence[Parameter], layouts: Sequence[BucketLayout]) -> dict[str, Parameter]:
    found: dict[str, Parameter] = {}
    for parameter in parameters:
        if found.setdefault(parameter.spec.name, parameter) is not parameter:
            raise UsageError(f"two contexts declare {parameter.spec.name}; rename one, or tie them in one context")
    planned = {spec for layout in layouts for spec in layout.specs}
    if differing := planned ^ {parameter.spec for parameter in parameters}:
        name = min(spec.name for spec in differing)
        raise UsageError(f"the declaration of {name} depends on the layout or on chance, and it must not")
    return found
