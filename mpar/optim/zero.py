"""AdamW under ZeRO: each sharding rank updates what it owns, and then sends the new weights to the others.

After backward, a step calls `reduce`, `grad_norm`, `update` and `clear_grads`, in that order. What ZeRO-2 and
ZeRO-3 add happens during forward and backward, and is in optim/stages.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpar.arrays import Array, DType, widened
from mpar.comm.axes import Axes
from mpar.comm.group import Pending
from mpar.errors import UsageError
from mpar.layout import BUCKET_BYTES
from mpar.layout.blocks import Shard
from mpar.layout.buckets import BucketLayout, plan_buckets
from mpar.layout.experts import ExpertSpread
from mpar.layout.sharing import sharing_of
from mpar.nn import Layer, Parameter, Sequential
from mpar.ops import Ops, portable
from mpar.ops.adamw import AdamStep
from mpar.optim.bucket import MOMENTS, Bucket, waves
from mpar.optim.overlap import OverlappingReducer
from mpar.optim.reducer import Reducer
from mpar.optim.stages import STAGES
from mpar.optim.weights import Weights, fill

CLIP_EPSILON = 1e-6  # PyTorch's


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
        self.buckets = [Bucket(layout, parameters, axes, ops, update_ops, grad_dtype) for layout in layouts]
        self.reducer = (OverlappingReducer if options.overlap else Reducer)(self.buckets, layers, axes)
        stage = max((layout.zero for layout in layouts), default=1)
        self.stage = STAGES[stage](self.reducer, options.overlap)
        self.updates = 0  # Adam's t, which a skipped step does not advance

    def allocate_grads(self) -> None:
        """Backward would do this too. But a GPU's pool would then cut them out of blocks that forward needs again."""
        if not self.options.release_grads:
            for bucket in self.buckets:
                bucket.allocate_lasting_grad()

    def reduce(self) -> None:
        self.reducer.finish()
        for bucket in self._to_sync("grad"):
            if bucket.owned:
                self.axes.tp.broadcast(bucket.own_grad, 0, why="sync_grad")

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
        step = AdamStep(
            grad_factor=clip / grad_scale,
            keep=1.0,
            beta1=options.beta1,
            beta2=options.beta2,
            step_size=learning_rate / (1 - portable.power(options.beta1, self.updates)),
            root_correction=math.sqrt(1 - portable.power(options.beta2, self.updates)),
            eps=options.eps,
        )
        with_decay = step._replace(keep=1 - learning_rate * options.weight_decay)
        with span("optimizer/adamw"):
            for bucket in self.buckets:
                if bucket.owned:
                    bucket.update(with_decay if bucket.layout.decays else step)
        with span("optimizer/publish"):
            self._share_weights()
        self._sync_after_update()

    def publish(self) -> None:
        """Bring every rank's weights up to date from their owners' master weights."""
        for bucket in self.buckets:
            bucket.round_master()
        self._share_weights()

    def _share_weights(self) -> None:
        for wave in waves(self.buckets):
            started = [self._start_sharing(bucket) for bucket in wave if bucket.layout.zero < 3]  # or there is no copy
            for pending in started:
                pending.wait()

    def _start_sharing(self, bucket: Bucket) -> Pending:
        if bucket.layout.owner is None:  # V2: each rank has updated an equal stretch
            return bucket.sharding.start_all_gather(bucket.data, why="share the updated weights")
        return bucket.sharding.start_broadcast(bucket.data, bucket.layout.owner, why="share the updated weights")

    def clear_grads(self) -> None:
        for bucket in self.buckets:
            bucket.clear_grad(self.options.release_grads)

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

    # The options sync_grad, sync_param and sync_moment, for layers whose tp copies drift. mpar's own do not.

    def _to_sync(self, what: str) -> list[Bucket]:
        if what not in self.options.sync:
            return []
        return [bucket for bucket in self.buckets if "tp" in bucket.sharing.copies]

    def _sync_after_update(self) -> None:
        for bucket in self._to_sync("param"):
            self.axes.tp.broadcast(bucket.lasting_data, 0, why="sync_param")
            if bucket.has_master:
                self._sync_state(bucket.master, "sync_param: the master weights")
        for bucket in self._to_sync("moment"):
            for moment in bucket.state.values():
                self._sync_state(moment, "sync_moment")

    def _sync_state(self, state: Array, why: str) -> None:
        group = self.axes.tp.host if isinstance(state, np.ndarray) else self.axes.tp
        if state.size:
            group.broadcast(state, 0, why=why)

    # For a training loop of one's own.

    @classmethod
    def for_model(
        cls, model: Layer, axes: Axes, ops: Ops, options: OptimizerOptions, bucket_bytes: int = BUCKET_BYTES
    ) -> "ZeroAdamW":
        """ZeRO-1 V2 for a model that is not cut into stages."""
        specs = [parameter.spec for parameter in model.parameters()]
        spread = ExpertSpread(dp=axes.dp.size if _spreads_experts(model.parameters(), axes) else 1)
        same_experts = spread.holders(axes.degrees, axes.at)
        sharings = [sharing_of(spec, axes.degrees, same_experts=same_experts) for spec in specs]
        layouts = plan_buckets(
            specs, sharings, axes.degrees, split_param=True, itemsize=ops.dtype.itemsize, limit=bucket_bytes
        )
        total_size = sum(spec.size for spec in specs)
        if spread.degree > 1:
            own = sum(spec.size for spec in specs if spec.expert is not None)
            total_size += axes.dp.all_reduce(own, why="count the other ranks' experts") - own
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


def _spreads_experts(parameters: Sequence[Parameter], axes: Axes) -> bool:
    """Layers that were split over other groups than `axes` would have unlike gradients added together."""
    contexts = [(parameter.spec, parameter.context) for parameter in parameters if parameter.context]
    for spec, ctx in contexts:
        if spec.axis is not None and ctx.tp.size * axes.tp.size > 1 and ctx.tp.ranks != axes.tp.ranks:
            raise UsageError(f"{spec.name} is split over ranks {list(ctx.tp.ranks)}; give its Context tp=axes.tp")
        if ctx.cp.size * axes.cp.size > 1 and ctx.cp.ranks != axes.cp.ranks:
            raise UsageError(f"the Context of {spec.name} splits the sequence over other ranks; give it cp=axes.cp")
        if spec.expert is not None and ctx.ep.size > 1 and set(ctx.ep.ranks) != set(axes.dp.ranks):
            raise UsageError(f"experts are spread over ranks {list(ctx.ep.ranks)}; give their Context ep=axes.dp")
    spread = {ctx.ep.size > 1 for spec, ctx in contexts if spec.expert is not None}
    if len(spread) > 1:
        raise UsageError("some experts are spread over ranks and others are not; give all their contexts one ep")
    return any(spread) if spread else any(ctx.ep.size > 1 for _, ctx in contexts)  # a rank may have no expert
