"""What the option words switch on, given the layout. A word or a flag that can do nothing there gets a notice."""

from dataclasses import dataclass

from mpar.arrays import DType, is_half
from mpar.job.fit import Degrees, chunks_of
from mpar.job.options import WORDS, Options
from mpar.nn import Context, MixtureOfExperts, Model, Sequential
from mpar.optim.zero import CLIP_EPSILON, OptimizerOptions
from mpar.pipeline.link import LinkOptions
from mpar.pipeline.schedule import SCHEDULES

OVERLAP_WORDS = {"enable_dp_comm_overlap", "sharding_comm_overlap", "shardingv1_comm_overlap", "enable_stage2_overlap"}


@dataclass(frozen=True)
class Features:
    link: LinkOptions
    optimizer: OptimizerOptions
    split_param: bool
    delay_scale: bool  # leave the division by the number of micro-batches until after the reduction
    timers: bool


def _obstacle(config: str, word: str, options: Options, d: Degrees) -> str | None:
    """Why a word has no effect, or None if it has one."""
    reasons = []
    if "overlap" in word:
        reasons.append((options.check, "under --check"))
        reasons.append((bool(options.collectives), "with --collectives, whose calls block"))
    if config == "tensor_parallel_config":
        reasons.append((d.tp == 1, "with tp 1"))
    elif config == "sharding_parallel_config":
        reasons.append((d.sharding == 1, "with shard 1"))
        reasons.append((word == "enable_stage2_overlap" and not options.zero, "under ZeRO-1"))
    elif word == "enable_dp_comm_overlap":
        reasons.append((d.replicas * d.cp == 1, "with one data replica"))
    elif word not in ("enable_release_grads", "enable_timer"):
        reasons.append((d.pp == 1, "with pp 1"))
    if word == "enable_delay_scale_loss":
        reasons.append((options.exact, "under --exact, which scales first"))
        reasons.append((options.gradient_accumulation_steps == 1, "with one micro-batch"))
        reasons.append(
            (config == "tensor_parallel_config" and d.pp > 1, "here: with pp, the pipeline's config decides")
        )
    elif word == "disable_partial_send_recv":
        reasons.append((d.tp == 1 or options.sequence_parallel, "with tp 1 or --sequence_parallel, where it is off"))
    elif word == "enable_clear_every_step_cache":
        reasons.append(("disable_p2p_cache_shape" in options.pipeline_parallel_config, "when the cache is disabled"))
    return next((reason for applies, reason in reasons if applies), None)


def choose_features(options: Options, degrees: Degrees, notices: list[str]) -> Features:
    on = set()
    for config in WORDS:
        for word in dict.fromkeys(getattr(options, config)):
            if reason := _obstacle(config, word, options, degrees):
                notices.append(f"{word} in --{config} has no effect {reason}")
            else:
                on.add(word)
    if "disable_p2p_cache_shape" in on:
        handshake = "message"
    elif "enable_clear_every_step_cache" in on:
        handshake = "step"
    else:
        handshake = "run"
    return Features(
        LinkOptions(
            handshake=handshake,
            # Under sequence parallelism the tp ranks hold different arrays, so each must send all of its own.
            in_shares=not options.sequence_parallel and "disable_partial_send_recv" not in on,
            overlap="enable_overlap_p2p_comm" in on,
        ),
        OptimizerOptions(
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            eps=options.adam_epsilon,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
            clip_epsilon=clip_epsilon_of(options),
            master_grad=options.amp_master_grad,
            offload=options.offload_optimizer,
            overlap=bool(on & OVERLAP_WORDS),
            release_grads="enable_release_grads" in on,
            sync=frozenset(word.removeprefix("sync_") for word in on if word.startswith("sync_")),
        ),
        split_param="split_param" in on or options.zero is not None,
        delay_scale="enable_delay_scale_loss" in on,
        timers="enable_timer" in on or not options.skip_profile_timer,
    )


def idle_flags(o: Options, model: Model, degrees: Degrees, dtype: DType) -> list[str]:
    """A notice for each flag that was given and can do nothing in this job."""
    saving = o.use_async_save or o.save_sharded_model or o.save_total_limit
    resuming = o.resume_from_checkpoint is not None
    evaluating = o.eval_data or o.eval_fraction
    is_v = o.schedule in SCHEDULES and SCHEDULES[o.schedule].is_v
    cases = [
        (o.sequence_parallel and degrees.tp == 1, "--sequence_parallel", "with tp 1"),
        (chunks_of(o) > 1 and degrees.pp == 1, f"--schedule {o.schedule}" if is_v else "interleaving", "with pp 1"),
        (o.amp_master_grad and not is_half(dtype), "--amp_master_grad", f"in {dtype.name}"),
        (o.tp_reduce_16bit and not is_half(dtype), "--tp_reduce_16bit", f"in {dtype.name}"),
        (o.tp_reduce_16bit and is_half(dtype) and degrees.tp == 1, "--tp_reduce_16bit", "with tp 1"),
        (o.use_moe and not model.experts, "--use_moe", "on a model without experts, unlike the preset tiny-moe"),
        (o.use_moe and model.experts and degrees.dp * degrees.ep == 1, "spreading the experts", "with dp 1"),
        (o.decay_tensors and not o.weight_decay, "--decay_tensors", "without --weight_decay"),
        (o.cp_mode and degrees.cp == 1, "--cp_mode", "with cp 1"),
        ((o.zero or 1) > 1 and degrees.sharding == 1, f"--zero {o.zero}", "with shard 1"),
        (o.router_aux_loss_coef and not model.experts, "--router_aux_loss_coef", "on a model without experts"),
        (
            o.router_aux_loss_coef and _ignores_balance(model),
            "--router_aux_loss_coef",
            "on routers without balance=ctx.balance",
        ),
        (o.eval_steps and not evaluating, "--eval_steps", "without --eval_data"),
        (o.max_eval_samples and not evaluating, "--max_eval_samples", "without --eval_data"),
        (o.min_learning_rate and o.lr_scheduler_type == "constant", "--min_learning_rate", "on a constant rate"),
        (saving and o.save_steps == 0, "an option for saving", "with --save_steps 0"),
        (o.ignore_load_lr_and_optim and not resuming, "--ignore_load_lr_and_optim", "without --resume"),
        (o.load_sharded_model, "--load_sharded_model", "here: the loader finds sharded weights itself"),
    ]
    return [f"{flag} has no effect {reason}" for idle, flag, reason in cases if idle]


def _ignores_balance(model: Model) -> bool:
    layers = Sequential(*model.units(Context(balance=1.0))).layers_within()
    weights = [layer.router.balance for layer in layers if isinstance(layer, MixtureOfExperts)]
    return bool(weights) and not any(weights)


def clip_epsilon_of(options: Options) -> float:
    return CLIP_EPSILON if options.clip_epsilon is None else options.clip_epsilon
