"""How much memory a rank needs, from shapes alone."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from mpar.arrays import is_half
from mpar.job.job import Job
from mpar.pipeline.schedule import compute_order


class Footprint(NamedTuple):
    """Bytes. The first three are exact and last the whole run; `activations` is an estimate of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def persistent(self) -> int:
        return self.weights + self.gradients + self.optimizer


def footprint(job: Job, at: Mapping[str, int], activations: int | None = None) -> Footprint:
    """On the rank's device. `activations` saves working those out again."""
    size = sum(bucket.size for bucket in job.buckets(at))
    return Footprint(
        weights=size * job.dtype.itemsize,
        gradients=size * job.grad_dtype.itemsize,
        optimizer=0 if job.options.offload_optimizer else optimizer_bytes(job, at),
        activations=peak_activations(job, at["pp"]) if activations is None else activations,
    )


def optimizer_bytes(job: Job, at: Mapping[str, int]) -> int:
    """Two moments, and master weights where the model's own are too narrow or out of reach."""
    owned = sum(len(bucket.owned(at["sharding"])) for bucket in job.buckets(at))
    return owned * job.wide_dtype.itemsize * (3 if is_half(job.dtype) or job.options.offload_optimizer else 2)


def peak_activations(job: Job, stage: int) -> int:
    """What the layers save for backward, for the micro-batches that the schedule has in flight."""
    model, options, tp, pp = job.model, job.options, job.degrees.tp, job.degrees.pp
    residual = model.hidden / (tp if options.sequence_parallel else 1)
    attention = 2 * (model.heads + model.kv_heads) * model.head_dim + model.heads * (job.seq_len + 64) / 2
    block = 4 * residual + (attention + model.mlp_width) / tp + 2 * model.top_k * model.hidden  # elements for one token
    parts = [
        len(blocks) * (residual if options.recompute else block) + (blocks.stop == model.layers) * model.vocab / tp
        for blocks in job.parts
    ]
    order = compute_order(str(options.schedule), stage, pp, len(job.parts) // pp, job.micro_batches)
    held = max(accumulate(-parts[work.part] if work.backward else parts[work.part] for work in order))
    return int((held + block) * job.micro_batch * job.seq_len * job.dtype.itemsize)
