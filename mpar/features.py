"""What the option words switch on, given the layout. A word that can do nothing there gets a notice."""

from dataclasses import dataclass

from mpar.config import WORDS, Options
from mpar.fit import Degrees
from mpar.optim.zero import OptimizerOptions
from mpar.pipeline.link import LinkOptions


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
    if config == "tensor_parallel_config":
        reasons.append((d.tp == 1, "with tp 1"))
    elif config == "sharding_parallel_config":
        reasons.append((d.sharding == 1, "with shard 1"))
    elif word == "enable_dp_comm_overlap":
        reasons.append((d.replicas == 1, "with one data replica"))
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
    handshake = (
        "message" if "disable_p2p_cache_shape" in on else "step" if "enable_clear_every_step_cache" in on else "run"
    )
    return Features(
        LinkOptions(
            handshake=handshake,
            # Under sequence parallelism the tp ranks hold different arrays, so each must send all of its own.
            partial=not options.sequence_parallel and "disable_partial_send_recv" not in on,
            overlap="enable_overlap_p2p_comm" in on,
        ),
        OptimizerOptions(
            beta1=options.adam_beta1,
            beta2=options.adam_beta2,
            eps=options.adam_epsilon,
            weight_decay=options.weight_decay,
            max_grad_norm=options.max_grad_norm,
            master_grad=options.amp_master_grad,
            offload=options.offload_optimizer,
            overlap=bool(on & {"enable_dp_comm_overlap", "sharding_comm_overlap", "shardingv1_comm_overlap"}),
            release_grads="enable_release_grads" in on,
            sync=frozenset(word.removeprefix("sync_") for word in on if word.startswith("sync_")),
        ),
        split_param="split_param" in on,
        delay_scale="enable_delay_scale_loss" in on,
        timers="enable_timer" in on or not options.skip_profile_timer,
    )
