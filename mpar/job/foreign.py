"""A Hugging Face or PaddleNLP trainer's JSON as `--config`.

Keys that mean what an option of mpar's means are honoured. Harmless ones are listed in one notice. Any
that would change the mathematics are refused, unless they are set to "off".
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from mpar.errors import UsageError, nearest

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
    "dataloader_shuffle": "shuffle",
}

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
    torch_empty_cache_steps accelerator_config fp16_backend tpu_metrics_debug mp_parameters fsdp_min_num_params"""
HARMLESS_PREFIXES = ("dataloader_", "ddp_", "hub_", "push_to_hub_", "torch_compile_", "trackio_", "_")

# Settings that mpar lacks, with the values that mean "off".
OFF: dict[str, tuple[Any, ...]] = {
    "optim": ("adamw", "adamw_torch", "adamw_torch_fused", "adamw_hf"),
    "average_tokens_across_devices": (True,),
    "continue_training": (True,),
    "train_sampling_strategy": ("random",),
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
            "fsdp",
            "adafactor",
            "group_by_length",
            "min_learning_rate",
            "lr_end",
            "lr_scheduler_kwargs",
            "optim_args",
            "packing",
            "zero_padding",
            "intokens",
            "load_best_model_at_end",
            "ignore_data_skip",
            "auto_find_batch_size",
            "quant_type",
            "load_in_8bit",
            "load_in_4bit",
            "split",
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


def translate(raw: Mapping[str, Any], ours: Collection[str], where: str) -> tuple[dict[str, Any], list[str]]:
    """The options in `raw` under mpar's names, and notices. `ours` lists those names."""
    table = {key.strip().replace("-", "_"): value for key, value in raw.items() if value is not None}
    ignored = _derive(table, where)
    options: dict[str, Any] = {}
    for key, value in table.items():
        if key in ours or key in RENAMED:
            name = RENAMED.get(key, key)
            if name in options and options[name] != value:
                raise UsageError(f"{where}: {key} contradicts another key that sets {name}")
            options[name] = value
        elif key in OFF and value not in OFF[key]:
            raise UsageError(f"{where}: {key} = {value!r} would change the training, and mpar does not implement it")
        elif key in OFF or key in HARMLESS.split() or key.startswith(HARMLESS_PREFIXES):
            ignored.append(key)
        else:
            raise UsageError(f"{where}: unknown key {key}{nearest(key, [*ours, *RENAMED])}")
    return options, [f"{where}: these keys have no effect in mpar: {', '.join(ignored)}"] if ignored else []


def _derive(table: dict[str, Any], where: str) -> list[str]:
    """Rewrite, in place, the keys whose meaning depends on their value or on other keys. Return those dropped."""
    dropped = []
    if str(table.get("max_steps")) == "-1":
        del table["max_steps"]
    if table.pop("num_train_epochs", None) is not None:
        if "max_steps" not in table:
            raise UsageError(f"{where}: mpar counts steps, not num_train_epochs; set max_steps")
        dropped.append("num_train_epochs")  # max_steps overrides it in those trainers too
    ratio = table.pop("warmup_ratio", 0)
    if isinstance(table.get("warmup_steps"), float) and 0 < table["warmup_steps"] < 1:
        ratio = table.pop("warmup_steps")  # transformers 5's way to give a ratio
    if ratio and not table.get("warmup_steps"):
        try:
            table["warmup_steps"] = math.ceil(float(ratio) * float(table["max_steps"]))
        except (KeyError, TypeError, ValueError, OverflowError):
            raise UsageError(f"{where}: a warm-up ratio must be a number, with max_steps beside it") from None
    if table.pop("overwrite_output_dir", False):  # it deletes nothing there, so here it takes the flag
        dropped.append("overwrite_output_dir")
    if "model_name_or_path" in table and table.get("lr_scheduler_type") == "constant" and table.pop("warmup_steps", 0):
        dropped.append("the warm-up")  # their "constant" has none
    if "sharding" in table:
        _derive_sharding(table, where)
    for key in OPTIONAL_DEGREES:
        if str(table.get(key)) in ("-1", "1"):
            del table[key]
    if (strategy := table.pop("save_strategy", "steps")) == "no":
        table["save_steps"] = 0
    elif strategy != "steps":
        dropped.append("save_strategy")
    if table.pop("use_cpu", False) is True or table.pop("no_cuda", False) is True:
        table["device"] = "cpu"
    if "hybrid_parallel_topo_order" in table:
        orders = {"pp_first": "dp pp sharding tp", "sharding_first": "dp sharding pp tp"}
        order = table.pop("hybrid_parallel_topo_order")
        table["order"] = orders.get(str(order), order)
    for key, theirs, mine in (("device", "gpu", "cuda"), ("lr_scheduler_type", "constant_with_warmup", "constant")):
        if table.get(key) == theirs:
            table[key] = mine
    return dropped


def _derive_sharding(table: dict[str, Any], where: str) -> None:
    """PaddleNLP's `sharding` is a stage, and perhaps "offload", as words or as a list."""
    value = table.pop("sharding")
    words = (" ".join(map(str, value)) if isinstance(value, list) else str(value)).lower().replace(",", " ").split()
    stages = [word for word in words if word != "offload"]
    if not words:
        return
    if stages not in (["stage1"], ["stage2"], ["stage3"]):
        raise UsageError(f"{where}: sharding = {value!r}: expected stage1, stage2 or stage3, and perhaps offload")
    if "offload" in words:
        table["tensorwise_offload_optimizer"] = True  # a key that contradicts this is then refused
    if stages != ["stage1"] or "zero" in table:
        table["sharding"] = stages[0]
    degree = next((k for k in ("sharding_parallel_degree", "sharding_degree", "shard") if k in table), "shard")
    if str(table.get(degree, -1)) == "-1":
        table.pop(degree, None)
        table["shard_all_replicas"] = True
