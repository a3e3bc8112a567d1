"""A job: options, model and rank count, checked against each other, with every default worked out.

It is a pure function of those three. So every rank reaches the same one without a message, and the
offline tools can ask what any rank would hold.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpar.arrays import DType, dtype_named, is_half, widened
from mpar.errors import UsageError, some
from mpar.job import fit
from mpar.job.features import Features, choose_features, idle_flags
from mpar.job.options import MAX_BATCH, MAX_MICRO_BATCHES, MAX_RANKS, Options
from mpar.layout.blocks import shard_range
from mpar.layout.buckets import BucketLayout, plan_buckets
from mpar.layout.mesh import Mesh, training_mesh
from mpar.layout.params import ParamSpec
from mpar.models.config import ModelConfig
from mpar.models.families import declarations
from mpar.pipeline.schedule import Step, build_schedule


@dataclass(frozen=True)
class Job:
    options: Options
    model: ModelConfig
    degrees: fit.Degrees
    mesh: Mesh
    parts: tuple[range, ...]  # the blocks in each part of the model; stage s has parts s, s + pp, ..
    features: Features
    dtype: DType
    seq_len: int
    micro_batch: int
    micro_batches: int  # in a step, on each replica
    learning_rate: float
    notices: tuple[str, ...]
    _buckets: dict[tuple[int, range | None], list[BucketLayout]] = field(default_factory=dict, init=False, repr=False)

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.micro_batches * self.degrees.replicas

    @property
    def wide_dtype(self) -> DType:
        return widened(self.dtype)

    @property
    def grad_dtype(self) -> DType:
        return self.wide_dtype if self.options.amp_master_grad else self.dtype

    @property
    def pad_to(self) -> str:
        """See `Sampler`. A stage that expects one shape must get it, and exact sums need one length."""
        if self.options.exact or self.options.golden:
            return "run"
        return self.features.link.handshake if self.degrees.pp > 1 else "message"

    @cached_property
    def specs(self) -> tuple[ParamSpec, ...]:
        return declarations(self.model)

    @cached_property
    def size(self) -> int:
        return sum(spec.size for spec in self.specs)

    @cached_property
    def flops_per_token(self) -> int:
        """6 for each weight that a token is multiplied by, and 12 x layers x seq x hidden for attention."""
        model = self.model
        block = model.hidden * (2 * (model.heads + model.kv_heads) * model.head_dim + model.mlp_width + model.experts)
        attention = 12 * self.seq_len * model.heads * model.head_dim
        return model.layers * (6 * block + attention) + 6 * model.vocab * model.hidden

    @cached_property
    def tied_across_stages(self) -> set[str]:
        return {self.specs[0].name} if self.model.tied and self.degrees.pp > 1 else set()

    def schedule(self, name: str | None = None) -> list[list[Step]]:
        pp = self.degrees.pp
        return build_schedule(name or str(self.options.schedule), pp, len(self.parts) // pp, self.micro_batches)

    def parts_of(self, stage: int) -> dict[int, range]:
        return {part: self.parts[part] for part in range(stage, len(self.parts), self.degrees.pp)}

    def specs_of(self, stage: int) -> list[ParamSpec]:
        found = (
            declarations(self.model, blocks, self.options.sequence_parallel) for blocks in self.parts_of(stage).values()
        )
        return list({spec.name: spec for specs in found for spec in specs}.values())

    def buckets(self, at: Mapping[str, int]) -> list[BucketLayout]:
        """The buffers of the rank at these coordinates. They depend on its stage and on its experts."""
        experts = shard_range(self.model.experts, self.degrees.dp, at["dp"]) if self.options.use_moe else None
        if (at["pp"], experts) not in self._buckets:
            self._buckets[at["pp"], experts] = self._plan_buckets(at["pp"], experts)
        return self._buckets[at["pp"], experts]

    def _plan_buckets(self, stage: int, experts: range | None) -> list[BucketLayout]:
        return plan_buckets(
            [s for s in self.specs_of(stage) if experts is None or s.expert is None or s.expert in experts],
            tied=self.tied_across_stages,
            spread_experts=experts is not None,
            tp=self.degrees.tp,
            sharding=self.degrees.sharding,
            split_param=self.features.split_param,
            itemsize=self.dtype.itemsize,
            limit=self.options.bucket_bytes,
        )

    def layout(self) -> dict[str, Any]:
        zero = "V2" if self.features.split_param else "V1"
        return {"ranks": len(self.mesh.ranks), **self.degrees._asdict(), "order": self.mesh.names, "zero": zero}


def make_job(options: Options, model: ModelConfig, ranks: int, *, pretrained: bool = False) -> Job:
    notices = []
    if model.unknown:
        notices.append(
            f"these keys of the model's config are not {model.family}'s and have no effect: {some(model.unknown, 9)}"
        )
    dtype = dtype_named(options.dtype or ("float64" if options.exact else "float32"))
    if options.exact and is_half(dtype):
        raise UsageError(f"--exact computes in float64, so it cannot be used with {dtype.name}")
    if options.exact and dtype != np.float64:
        notices.append(f"--exact computes in float64, not {dtype.name}")
        dtype = np.dtype("float64")
    seq_len = options.seq_len or min(128, model.positions)
    if seq_len > model.positions:
        raise UsageError(f"--seq_len {seq_len} is longer than the model's {model.positions} positions")

    if not 1 <= ranks <= MAX_RANKS:
        raise UsageError(f"a job may have from 1 to {MAX_RANKS:,} ranks, not {ranks:,}")
    degrees = fit.fit_degrees(options, model, ranks)
    chunks = fit.chunks_of(options) if degrees.pp > 1 else 1
    schedule = options.schedule or ("interleaved" if chunks > 1 else "1f1b")
    if chunks > 1 and schedule != "interleaved":
        raise UsageError(f"--virtual_pp_degree {chunks} needs --schedule interleaved, not {schedule}")
    order = fit.fit_order(options, degrees)
    parts = fit.fit_split(options.pp_split, model.layers, degrees.pp, chunks)
    micro_batch, micro_batches = fit.fit_batch(options, degrees, seq_len, chunks)
    if micro_batches > MAX_MICRO_BATCHES or micro_batch * micro_batches * degrees.replicas > MAX_BATCH:
        raise UsageError(
            f"a step may have {MAX_BATCH:,} samples and {MAX_MICRO_BATCHES:,} micro-batches on each replica, not "
            f"{degrees.replicas} replicas x {micro_batches:,} micro-batches x {micro_batch:,}"
        )
    learning_rate = (5e-5 if pretrained else 1e-3) if options.learning_rate is None else options.learning_rate
    notices += idle_flags(options, model, degrees, dtype)
    resolved = replace(
        options,
        tensor_parallel_degree=degrees.tp,
        pipeline_parallel_degree=degrees.pp,
        sharding_parallel_degree=degrees.sharding,
        order=order,
        pp_split=tuple(len(blocks) for blocks in parts),
        seq_len=seq_len,
        global_batch_size=micro_batch * micro_batches * degrees.replicas,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=micro_batches,
        learning_rate=learning_rate,
        dtype=dtype.name,
        schedule=schedule,
        virtual_pp_degree=chunks,
        sequence_parallel=options.sequence_parallel and degrees.tp > 1,
        use_moe=options.use_moe and model.experts > 0,
    )
    features = choose_features(resolved, degrees, notices)
    mesh = training_mesh(degrees._asdict(), order)
    job = Job(
        resolved,
        model,
        degrees,
        mesh,
        parts,
        features,
        dtype,
        seq_len,
        micro_batch,
        micro_batches,
        learning_rate,
        tuple(notices),
    )
    if chunks > 1:
        job.schedule()  # only interleaving can deadlock, and then it is refused now
    return job
