"""AdamW under ZeRO-1: each sharding rank updates what it owns, and then hands the new weights round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpar.arrays import Array
from mpar.comm.axes import Axes
from mpar.comm.monitor import Pending
from mpar.errors import UsageError
from mpar.layout import BUCKET_BYTES
from mpar.layout.blocks import Shard
from mpar.layout.buckets import BucketLayout, plan_buckets
from mpar.nn import Layer, Parameter, Sequential
from mpar.ops import Ops, portable
from mpar.ops.adamw import AdamStep
from mpar.optim.bucket import MOMENTS, Bucket, waves
from mpar.optim.reducer import Reducer
from mpar.optim.weights import Weights, fill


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


def _spreads_experts(parameters: Sequence[Parameter], axes: Axes) -> bool:
    """Layers that were split over other groups than `axes` would have unlike gradients added together."""
    contexts = [(parameter.spec, parameter.context) for parameter in parameters if parameter.context]
    for spec, ctx in contexts:
        if spec.axis is not None and ctx.tp.size * axes.tp.size > 1 and ctx.tp.ranks != axes.tp.ranks:
            raise UsageError(f"{spec.name} is split over ranks {list(ctx.tp.ranks)}; give its Context tp=axes.tp")
        if spec.expert is not None and ctx.ep.size > 1 and set(ctx.ep.ranks) != set(axes.dp.ranks):
            raise UsageError(f"experts are spread over ranks {list(ctx.ep.ranks)}; give their Context ep=axes.dp")
    spread = {ctx.ep.size > 1 for spec, ctx in contexts if spec.expert is not None}
    if len(spread) > 1:
        raise UsageError("some experts are spread over ranks and others are not; give all their contexts one ep")
    return any(spread) if spread else any(ctx.ep.size > 1 for _, ctx in contexts)  # a rank may have no expert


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
        update_ops = Ops(ops.dtype) if options.offload and ops.xp is not np else ops
        grad_dtype = ops.wide_dtype if options.master_grad else ops.dtype
        parameters: dict[str, Parameter] = {}
        for parameter in Sequential(*layers).parameters():
            if parameters.setdefault(parameter.spec.name, parameter) is not parameter:
                raise UsageError(f"two contexts declare {parameter.spec.name}; rename one, or tie them in one context")
        self.buckets = [Bucket(b, parameters, axes.at, axes.tp.size, ops, update_ops, grad_dtype) for b in layouts]
        self.reducer = Reducer(self.buckets, layers, axes, options.overlap)
        self.updates = 0  # Adam's t, which a skipped step does not advance

    @classmethod
    def for_model(
        cls, model: Layer, axes: Axes, ops: Ops, options: OptimizerOptions, bucket_bytes: int = BUCKET_BYTES
    ) -> "ZeroAdamW":
        """ZeRO-1 V2 for a model of one's own that is not cut into stages."""
        specs = [parameter.spec for parameter in model.parameters()]
        spread_experts = _spreads_experts(model.parameters(), axes)
        layouts = plan_buckets(
            specs,
            tp=axes.tp.size,
            sharding=axes.sharding.size,
            split_param=True,
            itemsize=ops.dtype.itemsize,
            limit=bucket_bytes,
            spread_experts=spread_experts,
        )
        total_size = sum(spec.size for spec in specs)
        if spread_experts:
            own = sum(spec.size for spec in specs if spec.expert is not None)
            total_size += axes.dp.all_reduce(own, why="count the other ranks' experts") - own
        return cls([model], layouts, total_size, axes, ops, options)

    def load_weights(self, weights: Weights) -> None:
        """Each rank takes only what it will update, and the sharding group hands that round."""
        fill(self.shards("master"), weights)
        self.publish()

    def reduce(self) -> None:
        self.reducer.finish()
        for bucket in self._replicas("grad"):
            self.axes.tp.broadcast(bucket.own(bucket.grad), 0, why="sync_grad")

    def grad_norm(self) -> float:
        """The norm of the whole gradient. It is the same on every rank, and not finite if any value is not."""
        ops, world = self.ops, self.axes.world
        grads: tuple[list[Array], list[Array]] = ([], [])
        for bucket in self.buckets:
            grads[bucket.layout.is_first_copy(self.axes.at)].append(bucket.own(bucket.grad))
        copies, counted = grads
        partial = ops.partial_squares(counted, world, self.total_size)
        if ops.dtype == np.float16:  # a copy must not count, but its overflow must stop every rank
            partial += 0 * ops.partial_squares(copies, world, self.total_size)
        total = ops.collapse(world.all_reduce(partial, why="sum the squared gradient norm"))
        return math.sqrt(world.read(total)[0])

    def update(self, learning_rate: float, norm: float, grad_scale: float = 1.0) -> None:
        """The gradients are `grad_scale` times too large; `norm` is their true norm."""
        options = self.options
        self.updates += 1
        clip = min(1.0, options.max_grad_norm / (norm + 1e-6)) if options.max_grad_norm else 1.0
        step = AdamStep(
            grad_factor=clip / grad_scale,
            keep=1.0,
            beta1=options.beta1,
            beta2=options.beta2,
            step_size=learning_rate / (1 - portable.power(options.beta1, self.updates)),
            root_correction=math.sqrt(1 - portable.power(options.beta2, self.updates)),
            eps=options.eps,
        )
        decayed = step._replace(keep=1 - learning_rate * options.weight_decay)
        with self.axes.world.monitor.span("optimizer/adamw"):
            for bucket in (bucket for bucket in self.buckets if bucket.owned):
                arrays = (bucket.master, bucket.grad_for_update(), bucket.state["exp_avg"], bucket.state["exp_avg_sq"])
                bucket.update_ops.adamw(*arrays, decayed if bucket.kind.decays else step)
        with self.axes.world.monitor.span("optimizer/publish"):
            self.publish()
        for bucket in self._replicas("param", owned_only=False):
            self.axes.tp.broadcast(bucket.data, 0, why="sync_param")
            if bucket.has_master and bucket.owned:
                self._sync_state(bucket.master, "sync_param: the master weights")
        for bucket in self._replicas("moment"):
            for name in MOMENTS:
                self._sync_state(bucket.state[name], "sync_moment")

    def publish(self) -> None:
        """Bring every rank's weights up to date from their owners' master weights."""
        for wave in waves(self.buckets):
            for pending in [self._start_sharing(bucket) for bucket in wave]:
                pending.wait()

    def _start_sharing(self, bucket: Bucket) -> Pending:
        bucket.round_master()
        if bucket.layout.owner is None:
            return self.axes.sharding.start_all_gather(bucket.data, why="share the updated weights")
        return self.axes.sharding.start_broadcast(bucket.data, bucket.layout.owner, why="share the updated weights")

    def clear_grads(self) -> None:
        for bucket in self.buckets:
            bucket.clear_grad(self.options.release_grads)

    def shards(self, what: str, prefix: str = "", *, once: bool = False) -> list[Shard]:
        """See `Bucket.shards`. With `once`, copies are left out, so the job holds each owned element once."""
        buckets = [b for b in self.buckets if not once or b.layout.is_first_copy(self.axes.at)]
        return [shard for bucket in buckets for shard in bucket.shards(what, prefix)]

    def state(self, weight_prefix: str = "", *, once: bool = False) -> list[Shard]:
        """What this rank updates: its master weights, and its moments under their own prefixes."""
        prefixes = {"master": weight_prefix, **{moment: f"{moment}/" for moment in MOMENTS}}
        return [shard for what, prefix in prefixes.items() for shard in self.shards(what, prefix, once=once)]

    def _replicas(self, what: str, owned_only: bool = True) -> list[Bucket]:
        wanted = what in self.options.sync
        return [b for b in self.buckets if wanted and b.kind.replicated and (b.owned or not owned_only)]

    def _sync_state(self, state: Array, why: str) -> None:
        (self.axes.tp.host if isinstance(state, np.ndarray) else self.axes.tp).broadcast(state, 0, why=why)
