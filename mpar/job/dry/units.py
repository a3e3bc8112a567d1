"""What each unit of a model costs one rank for one micro-batch. Units that are alike run once."""

from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from mpar.comm.axes import Axes
from mpar.job.dry.ops import DryOps
from mpar.job.dry.world import DryWorld, Message
from mpar.job.job import Job
from mpar.layout.blocks import Shape, TensorInfo
from mpar.layout.params import PerAxis
from mpar.nn import Context, Layer, MicroBatch


class UnitCost(NamedTuple):
    input: TensorInfo | None
    output: TensorInfo | None
    messages: list[Message]
    flops: int
    saved: int  # bytes, from the end of its forward until its backward
    forward_peak: int  # the most bytes that it holds during forward, its input among them
    backward_peak: int  # the same for backward, with what it saved
    observed: list[Shape]  # the outputs of its named layers
    forward_flops: int
    # If backward is split, `backward_peak` is that of I, and these are of W.
    deferred: int  # bytes, from the end of I until W
    deferred_peak: int
    deferred_flops: int


def dry_rank(job: Job, at: PerAxis, last_sent: dict[str, Any] | None = None) -> DryWorld:
    return DryWorld(job.mesh.rank_at(at), len(job.mesh.ranks), last_sent)


def unit_costs(job: Job, at: PerAxis, on_gpu: bool, split: bool = False) -> list[UnitCost]:
    """For every unit, on whichever stage has it, as the rank with these other coordinates runs it."""
    world = dry_rank(job, at)
    axes = Axes(world, job.mesh)
    dry = DryOps(job, on_gpu, axes.cp)
    ctx = job.context(dry.ops, axes)
    units = job.units(ctx)
    costs: list[UnitCost] = []
    known: dict[Hashable, UnitCost] = {}
    for unit in units:
        arriving = costs[-1].output if costs else None
        kind = (arriving, _structure(unit))
        if kind not in known:
            known[kind] = _run(unit, arriving, job, ctx, world, dry, split)
        costs.append(known[kind])
    return costs


def _structure(unit: Layer) -> Hashable:
    """Its layers' classes and their whole-number settings, and its parameters' shapes. Not names or scales."""
    layers = [(type(x), *(v for v in vars(x).values() if isinstance(v, int))) for x in unit.layers_within()]
    return tuple(layers), tuple(parameter.shape for parameter in unit.parameters())


def _run(
    unit: Layer, arriving: TensorInfo | None, job: Job, ctx: Context, world: DryWorld, dry: DryOps, split: bool
) -> UnitCost:
    memory, observed = dry.memory, []
    for parameter in unit.parameters():
        parameter.data = memory.empty(parameter.shape, job.dtype)
        parameter.grad = memory.empty(parameter.shape, job.grad_dtype)
    # The tokens are real, and spread over the vocabulary.
    tokens = np.arange(job.micro_batch * job.seq_len).reshape(job.micro_batch, -1) * 7919 % job.model.vocab
    batch = ctx.cut(MicroBatch(tokens, tokens, tokens.size, memory.empty(1), global_rows=job.global_batch))
    batch.observe = lambda name, array: observed.extend([array.shape] if name.startswith("act/") else [])
    before, flops_before = memory.live, dry.flops

    memory.peak = before
    y, saved = unit.forward(memory.empty(*arriving) if arriving else None, batch)
    output = None if y is None else TensorInfo(y.shape, y.dtype)
    del y  # if the next unit keeps it, it counts there
    forward_peak, held = memory.peak - before, memory.live - before
    forward_flops = dry.flops - flops_before

    memory.peak = memory.live
    stack = [saved]  # as in the runner, backward gets the only reference
    del saved
    with ExitStack() as scope:
        deferred = scope.enter_context(batch.deferring()) if split else []
        unit.backward(stack.pop(), memory.empty(*output) if output else None, batch)
    backward_peak, waiting, flops_until_w = memory.peak - before, memory.live - before, dry.flops

    memory.peak = memory.live
    while deferred:
        deferred.pop(0)()
    return UnitCost(
        input=arriving,
        output=output,
        messages=world.tally.take(),
        flops=dry.flops - flops_before,
        saved=held,
        forward_peak=forward_peak,
        backward_peak=backward_peak,
        observed=observed,
        forward_flops=forward_flops,
        deferred=waiting,
        deferred_peak=memory.peak - before,
        deferred_flops=dry.flops - flops_until_w,
    )
