"""Making a job: checking the options against the model and the ranks, and working out every default."""

from collections import Counter
from dataclasses import replace

import numpy as np

from mpar.arrays import dtype_named, is_half
from mpar.errors import UsageError, either, some
from mpar.job import fit
from mpar.job.features import choose_features, idle_flags
from mpar.job.job import Job
from mpar.job.options import MAX_BATCH, MAX_MICRO_BATCHES, MAX_RANKS, Options
from mpar.job.pipeline import fit_schedule, own_schedule, with_sizes_of
from mpar.job.rules import choose_groups, idle_rule_flags
from mpar.layout.mesh import training_mesh
from mpar.nn import Model
from mpar.optim.groups import Groups


def make_job(
    options: Options,
    model: Model,
    ranks: int,
    *,
    pretrained: bool = False,
    groups: Groups | None = None,
    most_tokens: int = fit.MICRO_BATCH_TOKENS,
) -> Job:
    notices = model.notices()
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
    if own := own_schedule(options):
        options = with_sizes_of(own, options)
        notices += own.notices
        if own.stages and ranks % own.stages:
            raise UsageError(f"{options.schedule} has {own.stages} rows, so launch a multiple of {own.stages} ranks")
    if (options.expert_parallel_degree or 1) > 1 and not model.experts:
        notices.append("--ep has no effect on a model without experts")
        options = replace(options, expert_parallel_degree=None)
    degrees = fit.fit_degrees(options, model, ranks)
    order = fit.fit_order(options, degrees)
    micro_batch, micro_batches = fit.fit_batch(options, degrees, seq_len, most_tokens)
    global_batch = micro_batch * micro_batches * degrees.replicas
    if micro_batches > MAX_MICRO_BATCHES or global_batch > MAX_BATCH:
        raise UsageError(
            f"a step may have {MAX_BATCH:,} samples and {MAX_MICRO_BATCHES:,} micro-batches on each replica, not "
            f"{degrees.replicas} replicas x {micro_batches:,} micro-batches x {micro_batch:,}"
        )
    if global_batch % (options.loss_group_size or 1):
        divisors = either(fit.divisors(global_batch))
        raise UsageError(f"--loss_group_size must divide the global batch of {global_batch}; use {divisors}")
    schedule = fit_schedule(options, own, degrees.pp, micro_batches)
    split = fit.fit_split(options.pp_split, model.layers, degrees.pp, len(schedule.placement))
    default_rate = 5e-5 if pretrained else 1e-3
    learning_rate = default_rate if options.learning_rate is None else options.learning_rate
    if (options.min_learning_rate or 0) > learning_rate:
        raise UsageError(f"--min_learning_rate {options.min_learning_rate} is above the peak rate, {learning_rate}")
    if model.asked_balance and not options.router_aux_loss_coef:
        notices.append(
            "the model's config turns on a balance loss, and this run has none. For mpar's, which is taken for each "
            f"sequence and layer, add --router_aux_loss_coef {model.asked_balance}"
        )
    notices += idle_flags(options, model, degrees, dtype)
    if groups is None:
        groups = choose_groups(options, model)
        notices += idle_rule_flags(options, groups)
    zero = (options.zero or 1) if degrees.sharding > 1 else 1
    resolved = replace(
        options,
        context_parallel_degree=degrees.cp if degrees.cp > 1 else None,
        cp_mode=_cp_mode(options, model, notices) if degrees.cp > 1 else None,
        expert_parallel_degree=degrees.ep if degrees.ep > 1 else None,
        zero=zero if zero > 1 else None,
        save_sharded_model=options.save_sharded_model or zero == 3,  # no rank has the whole of a weight to write
        tensor_parallel_degree=degrees.tp,
        pipeline_parallel_degree=degrees.pp,
        sharding_parallel_degree=degrees.sharding,
        order=order,
        pp_split=tuple(len(blocks) for blocks in split),
        seq_len=seq_len,
        global_batch_size=global_batch,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=micro_batches,
        learning_rate=learning_rate,
        dtype=dtype.name,
        schedule=schedule.name,
        virtual_pp_degree=max(Counter(schedule.placement).values()),
        sequence_parallel=options.sequence_parallel and degrees.tp > 1,
        use_moe=options.use_moe and model.experts > 0 and options.expert_parallel_degree is None,
    )
    features = choose_features(resolved, degrees, notices)
    mesh = training_mesh(degrees.axes, order)
    job = Job(
        resolved,
        model,
        degrees,
        mesh,
        split,
        schedule,
        features,
        dtype,
        seq_len,
        micro_batch,
        micro_batches,
        global_batch,
        learning_rate,
        tuple(notices),
        groups,
    )
    if len(split) > degrees.pp:  # only these can be refused. The others are checked too, when they are first needed
        _ = job.schedule.orders
    return job


def _cp_mode(options: Options, model: Model, notices: list[str]) -> str:
    if own := model.own_layers:
        notices.append(
            f"under --cp a layer is handed only some of a sequence's tokens, so {some(own)} must treat "
            "each token by itself, or fetch the others over ctx.cp. "
            "A loss term that belongs to no token goes on cp rank 0 alone. `mpar golden layouts` checks both"
        )
    mode = options.cp_mode or "ring"
    if options.exact and mode == "ring":
        notices.append("--exact sends attention by heads, as --cp_mode ulysses does, since a ring rounds at every hop")
        return "ulysses"
    return mode
