"""A Hugging Face or PaddleNLP trainer's JSON as `--config`.

Keys that mean what an option of mpar's means are honoured. Harmless ones are listed in one notice. Any
that would change the mathematics are refused, unless they are set to "off"; and all of them at once.

In such a file the rate defaults to 5e-5 (2e-5 for TRL), `constant` has no warm-up, and an epoch's last batch runs
short, as in that trainer. Any other key that is left out has mpar's default, with a notice where that differs.
"""

import math
import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mpar.errors import UsageError, nearest
from mpar.files.text import user_path

RENAMED = {
    "model_name_or_path": "model",
    "tokenizer_name_or_path": "tokenizer",
    "tokenizer_name": "tokenizer",
    "max_seq_length": "seq_len",
    "max_length": "seq_len",
    "block_size": "seq_len",
    "train_file": "data",
    "dataset_name_or_path": "data",
    "input_dir": "data",
    "validation_file": "eval_data",
    "gradient_checkpointing": "recompute",
    "tensorwise_offload_optimizer": "offload_optimizer",
    "use_expert_parallel": "use_moe",
    "ddp_timeout": "hang_timeout",
    "sharding_degree": "sharding_parallel_degree",
    "context_parallel_size": "context_parallel_degree",
    "sep_parallel_size": "sep_parallel_degree",
    "expert_model_parallel_size": "expert_parallel_degree",
    "activation_checkpointing": "recompute",
    "packing": "pack_documents",
    "dataset_text_field": "text_column",
    "min_lr": "min_learning_rate",
    "dataloader_shuffle": "shuffle",
}

ONLY_TRLS = {"assistant_only_loss", "completion_only_loss", "dataset_text_field", "packing", "packing_strategy"}
ONLY_PADDLES = {"input_dir", "continue_training", "data_impl"}

THEIR_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf")

SWITCHED_ON_BY_ANY = ("recompute",)  # transformers has two keys for it, and writes both

# Trainers write these even when the axis is off, as -1 or 1.
OPTIONAL_DEGREES = ("context_parallel_degree", "context_parallel_size", "expert_parallel_degree")

HARMLESS = """do_train do_eval do_predict do_export report_to run_name project disable_tqdm log_level log_level_replica
    log_on_each_node logging_strategy logging_first_step logging_nan_inf_filter evaluation_strategy eval_strategy
    per_device_eval_batch_size eval_accumulation_steps eval_iters test_iters eval_delay eval_on_start
    eval_with_do_generation metric_for_best_model greater_is_better prediction_loss_only remove_unused_columns
    label_names push_to_hub save_safetensors save_on_each_node unified_checkpoint unified_checkpoint_config
    skip_memory_metrics local_rank cache_dir overwrite_cache preprocessing_num_workers distributed_dataloader
    use_flash_attention use_fused_rms_norm use_fused_rope use_fast_layer_norm fuse_attention_qkv fuse_attention_ffn
    fuse_sequence_parallel_allreduce tensor_parallel_output recompute_granularity pp_recompute_interval
    recompute_use_reentrant gradient_checkpointing_kwargs attn_implementation torch_compile tf32 use_cache
    fp16_opt_level scale_loss half_precision_backend bf16_full_eval fp16_full_eval amp_custom_black_list
    amp_custom_white_list data_impl lazy benchmark enable_linear_fused_grad_add data_parallel_config
    include_num_input_tokens_seen include_tokens_per_second include_for_metrics low_cpu_mem_usage fsdp_config
    use_liger_kernel liger_kernel_config eval_do_concat_batches eval_use_gather_object batch_eval_metrics debug
    enable_jit_checkpoint restore_callback_states_from_checkpoint full_determinism length_column_name use_ipex
    include_inputs_for_metrics jit_mode_eval past_index ray_scope use_legacy_prediction_loop
    torch_empty_cache_steps accelerator_config fp16_backend tpu_metrics_debug mp_parameters fsdp_min_num_params
    activation_checkpointing_kwargs use_fast_tokenizer trust_remote_code token use_auth_token torch_dtype streaming
    share_folder skip_warmup dataset_num_proc padding_free pad_to_multiple_of pad_token eval_packing shuffle_dataset
    truncation_mode packing_strategy activation_offloading assistant_only_loss"""
# Where those trainers' defaults are not mpar's: the options that would set it, and the difference.
DEFAULTS = [
    (
        {"per_device_train_batch_size", "micro_batch_size", "global_batch_size"},
        "the batch is 24 in all, not 8 a replica",
    ),
    ({"max_steps", "num_train_epochs"}, "the run is 60 steps, not 3 epochs"),
    ({"seq_len"}, "the sequence is 128 tokens, not 1,024"),
    ({"seed"}, "the seed is 0, not 42"),
    ({"save_steps"}, "only the last step is saved, not every 500th"),
    ({"dropout"}, "dropout is 0, not the rates in the model's config"),
]
HARMLESS_PREFIXES = ("dataloader_", "ddp_", "hub_", "push_to_hub_", "torch_compile_", "trackio_", "_")

# Settings that mpar lacks, with the values that mean "off".
OFF: dict[str, tuple[Any, ...]] = {
    "average_tokens_across_devices": (True,),
    "keep_linebreaks": (True,),
    "model_revision": ("main",),
    "train_sampling_strategy": ("random",),
    "completion_only_loss": (True,),
    "loss_type": ("nll", "chunked_nll"),
    "eos_token": ("<EOS_TOKEN>",),  # as TRL writes it when it is not set
    "num_cycles": (0.5,),
    **dict.fromkeys(
        [
            "label_smoothing_factor",
            "neftune_noise_alpha",
            "neftune",
            "lora",
            "prefix_tuning",
            "use_peft",
            "deepspeed",
            "adafactor",
            "group_by_length",
            "fsdp",
            "lr_end",
            "lr_scheduler_kwargs",
            "optim_args",
            "zero_padding",
            "intokens",
            "load_best_model_at_end",
            "ignore_data_skip",
            "auto_find_batch_size",
            "quant_type",
            "load_in_8bit",
            "load_in_4bit",
            "hidden_dropout_prob",
            "attention_probs_dropout_prob",
            "data_seed",
            "decay_steps",
            "src_length",
            "save_only_model",
        ],
        (False, "", [], {}),
    ),
}


class Translation(NamedTuple):
    options: dict[str, Any]
    notices: list[str]
    defaults: dict[str, Any]  # the trainer's, for keys that the file leaves out. A checkpoint's options win over them


def translate(raw: Mapping[str, Any], ours: Collection[str], where: str, flags: Mapping[str, Any]) -> Translation:
    """The options in `raw` under mpar's names, which `ours` lists. `flags` are the options that were given too."""
    table = {key.strip().replace("-", "_"): value for key, value in raw.items() if value is not None}
    defaults, differences = _trainers_defaults(table, ours, flags)
    obstacles: list[str] = []
    ignored: list[str] = []
    derivations = (_derive_length, partial(_derive_rate, defaults), _derive_data, _derive_task)
    for derive in (*derivations, _derive_rule, _derive_fsdp, _derive_sharding, _derive_batches, _derive_others):
        try:
            ignored += derive(table, flags)
        except UsageError as obstacle:
            obstacles.append(str(obstacle))

    options: dict[str, Any] = {}
    for key, value in table.items():
        if key in ours or key in RENAMED:
            name = RENAMED.get(key, key)
            if name in SWITCHED_ON_BY_ANY and name in options:
                value = value or options[name]
            elif name in options and options[name] != value:
                obstacles.append(f"{key} contradicts another key that sets {name}")
            options[name] = value
        elif key in OFF and value not in OFF[key]:
            obstacles.append(f"{key} = {value!r} would change the training, and mpar does not implement it")
        elif key in OFF or key in HARMLESS.split() or key.startswith(HARMLESS_PREFIXES):
            ignored.append(key)
        else:
            obstacles.append(f"unknown key {key}{nearest(key, [*ours, *RENAMED])}")
    if obstacles:
        raise UsageError(f"{where}: " + "\n  and ".join(obstacles))

    notices = [f"{where}: these keys have no effect in mpar: {', '.join(ignored)}"] if ignored else []
    given = {*options, *flags}
    omitted = [text for names, text in differences if not names & given]
    if omitted and "resume_from_checkpoint" not in given:
        notices.append(
            f"{where} leaves some keys out, and mpar's defaults are not that trainer's: {'; '.join(omitted)}"
        )
    if table.get("assistant_only_loss") is False:
        notices.append(f"{where} has assistant_only_loss false, but mpar trains a conversation only on its answers")
    return Translation(options, notices, defaults)


def _trainers_defaults(
    table: Mapping[str, Any], ours: Collection[str], flags: Mapping[str, Any]
) -> tuple[dict[str, Any], list[tuple[set[str], str]]]:
    """Those that mpar follows, and those that it names. A file is a trainer's if it has any key that is not mpar's."""
    if table.keys() <= set(ours):
        return {}, []
    followed = {"learning_rate": 2e-5 if table.keys() & ONLY_TRLS else 5e-5, "dataloader_drop_last": False}
    if not table.keys() & ONLY_PADDLES:
        return followed, DEFAULTS
    # PaddleNLP's run_pretrain.py.
    differences = [*DEFAULTS, ({"min_learning_rate"}, "min_learning_rate is 0, not 1e-5")]
    if "continue_training" not in table:
        differences.append(
            (set(), "the model's weights are loaded, where continue_training's default takes random ones")
        )
    return followed, differences


# Each of these rewrites, in place, keys whose meaning depends on their value or on others. It returns those it drops.


def _derive_length(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    dropped = []
    if str(table.get("max_steps")) == "-1":
        del table["max_steps"]
    if "max_steps" in table and table.pop("num_train_epochs", None) is not None:
        dropped.append("num_train_epochs")  # max_steps overrides it in those trainers too
    if "decay_steps" in table and table["decay_steps"] == table.get("max_steps"):
        del table["decay_steps"]
    for key in ("save_steps", "eval_steps", "logging_steps"):
        if _is_a_ratio(table.get(key)):
            table[key] = _share_of_the_steps(table.pop(key), table, key)
    return dropped


def _is_a_ratio(steps: Any) -> bool:
    return isinstance(steps, float) and 0 < steps < 1


def _share_of_the_steps(ratio: Any, table: Mapping[str, Any], key: str) -> int:
    try:
        return math.ceil(float(ratio) * float(table["max_steps"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        raise UsageError(f"{key} as a ratio must be a number, with max_steps beside it") from None


def _derive_rate(defaults: Mapping[str, Any], table: dict[str, Any], flags: Mapping[str, Any]) -> list[str]:
    ratio = table.pop("warmup_ratio", 0)
    if _is_a_ratio(table.get("warmup_steps")):
        ratio = table.pop("warmup_steps")  # transformers 5's way to give a ratio
    if table.get("lr_scheduler_type") == "cosine_with_min_lr":
        table["lr_scheduler_type"], settings = "cosine", table.get("lr_scheduler_kwargs")
        if isinstance(settings, dict) and list(settings) == ["min_lr"]:
            table |= table.pop("lr_scheduler_kwargs")
        elif isinstance(settings, dict) and list(settings) == ["min_lr_rate"]:
            peak = flags.get("learning_rate", table.get("learning_rate", defaults["learning_rate"]))
            try:
                table["min_lr"] = float(table.pop("lr_scheduler_kwargs")["min_lr_rate"]) * float(peak)
            except (TypeError, ValueError):
                raise UsageError("min_lr_rate and learning_rate must be numbers") from None
    if defaults and table.get("lr_scheduler_type") == "constant":  # a trainer's "constant" has no warm-up
        return ["the warm-up"] if table.pop("warmup_steps", 0) or ratio else []
    if ratio and table.get("warmup_steps"):
        return ["warmup_ratio"]
    if ratio and "max_steps" in table:
        table["warmup_steps"] = _share_of_the_steps(ratio, table, "the warm-up")
    elif ratio:
        table.pop("warmup_steps", None)
        table["warmup_ratio"] = ratio
    return []


def _derive_data(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    shares = {key: table.pop(key) for key in ("validation_split_percentage", "split") if key in table}
    if not table.pop("continue_training", True) and "model_name_or_path" in table:  # random weights of that shape
        folder = str(table["model_name_or_path"])
        if not user_path(folder).is_dir():
            raise UsageError(f"continue_training = 0 needs the config.json of {folder} in a local folder")
        table["model_name_or_path"] = str(Path(folder, "config.json"))
        if (user_path(folder) / "tokenizer.json").exists() and not any(key.startswith("tokenizer") for key in table):
            table["tokenizer"] = folder
    if {*table, *flags} & {"validation_file", "eval_data", "eval_fraction"}:
        return list(shares)
    for key, value in shares.items():
        try:
            parts = [float(part) for part in re.split("[,/]", str(value or 0))]
            held_out = parts[0] / 100 if key != "split" else sum(parts[1:]) / (sum(parts) or 1)
        except ValueError:
            raise UsageError(
                f"{key} = {value!r} is not {'a number' if key != 'split' else 'such as 949,50,1'}"
            ) from None
        table["eval_fraction"] = held_out
    return []


def _derive_task(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    """Scripts obey do_train. A Trainer does not read it, and false is what TrainingArguments writes by default."""
    if table.get("do_train", True) not in (False, "false", "False") or "max_steps" in flags:
        return []
    is_default = "accelerator_config" in table and (not table.get("do_eval") or table.get("eval_strategy") != "no")
    if is_default:
        del table["do_train"]
        return ["do_train (false, as TrainingArguments writes it; --max_steps 0 only evaluates)"]
    if not table.pop("do_eval", False):
        raise UsageError("do_train is false and do_eval is not true, so there is nothing to do")
    del table["do_train"]
    table["max_steps"] = 0
    if not {*table, *flags} & {"validation_file", "eval_data", "eval_fraction"}:
        table["eval_fraction"] = 0.05  # as run_clm.py holds out
    return ["num_train_epochs"] if table.pop("num_train_epochs", None) else []


def _derive_others(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    dropped = []
    if table.pop("overwrite_output_dir", False):  # it deletes nothing there, so here it takes the flag
        dropped.append("overwrite_output_dir")
    for key in OPTIONAL_DEGREES:
        if str(table.get(key)) in ("-1", "1"):
            del table[key]
    if (strategy := table.pop("save_strategy", "steps")) == "no":
        table["save_steps"] = 0
    elif strategy != "steps":
        dropped.append("save_strategy")
    use_cpu = table.pop("use_cpu", False)
    no_cuda = table.pop("no_cuda", False)  # its older name
    if use_cpu is True or no_cuda is True:
        table["device"] = "cpu"
    if "hybrid_parallel_topo_order" in table:
        orders = {"pp_first": "dp pp sharding tp", "sharding_first": "dp sharding pp tp"}
        order = table.pop("hybrid_parallel_topo_order")
        table["order"] = orders.get(str(order), order)
    for key, theirs, mine in (("device", "gpu", "cuda"), ("lr_scheduler_type", "constant_with_warmup", "constant")):
        if table.get(key) == theirs:
            table[key] = mine
    return dropped


def _derive_rule(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    name = str(table.get("optim", "adamw")).strip().lower()
    if name in THEIR_ADAMW:
        table["optim"] = "adamw"
    elif name not in ("adamw", "muon") and not name.endswith(".py") and "optim" not in flags:
        raise UsageError(
            f"optim = {table.pop('optim')!r} would change the training, and mpar has only adamw, muon and FILE.py"
        )
    elif "optim" in flags:
        table.pop("optim", None)
    return []


def _derive_batches(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    if table.get("train_sampling_strategy") == "sequential":
        del table["train_sampling_strategy"]
        table["dataloader_shuffle"] = False
    settings = table.get("accelerator_config")
    if isinstance(settings, str):
        raise UsageError("accelerator_config names a file, which may change the batches; put its keys in its place")
    if isinstance(settings, dict):
        accumulation = settings.get("gradient_accumulation_kwargs")
        if settings.get("split_batches") or (isinstance(accumulation, dict) and "num_steps" in accumulation):
            raise UsageError("accelerator_config changes the size of a batch; say that with global_batch_size")
    return []


def _derive_fsdp(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    """FSDP is ZeRO-3 if it frees the weights after forward, and otherwise ZeRO-2."""
    value, settings = table.get("fsdp"), table.get("fsdp_config")
    if not value:
        return []
    words = (
        [] if value is True else str(" ".join(map(str, value)) if isinstance(value, list) else value).lower().split()
    )
    settings = settings if isinstance(settings, dict) else {}
    strategies = [word for word in words if word not in ("auto_wrap", "offload")]
    strategies = strategies or [str(settings.get("reshard_after_forward", True)).lower()]
    stages = {"full_shard": "stage3", "true": "stage3", "shard_grad_op": "stage2", "false": "stage2", "no_shard": ""}
    if len(strategies) > 1 or strategies[0] not in stages or table.get("sharding"):
        raise UsageError(f"fsdp = {value!r}: say how the ranks shard with mpar's zero and shard")
    del table["fsdp"]
    offloads = "offload" in words or settings.get("cpu_offload")
    if stages[strategies[0]]:
        table["sharding"] = stages[strategies[0]] + (" offload" if offloads else "")
    return []


def _derive_sharding(table: dict[str, Any], flags: Collection[str]) -> list[str]:
    """PaddleNLP's `sharding` is a stage, and perhaps "offload", as words or as a list."""
    value = table.pop("sharding", "")
    words = (" ".join(map(str, value)) if isinstance(value, list) else str(value)).lower().replace(",", " ").split()
    stages = [word for word in words if word != "offload"]
    if not words:
        return []
    if stages not in (["stage1"], ["stage2"], ["stage3"]):
        raise UsageError(f"sharding = {value!r}: expected stage1, stage2 or stage3, and perhaps offload")
    if "offload" in words:
        table["tensorwise_offload_optimizer"] = True  # a key that contradicts this is then refused
    if stages != ["stage1"] or "zero" in table:
        table["sharding"] = stages[0]
    degree = next((k for k in ("sharding_parallel_degree", "sharding_degree", "shard") if k in table), "shard")
    if str(table.get(degree, -1)) == "-1":
        table.pop(degree, None)
        table["shard_all_replicas"] = True
    return []
