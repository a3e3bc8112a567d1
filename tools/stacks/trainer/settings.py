"""The driver's flags and the pack's options, as the Trainer's arguments and its model."""

import argparse
import json
import os
from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.distributed import DistributedConfig

from mpar.golden import Reference

# A pack's options that the Trainer has under the same name.
SHARED_OPTIONS = (
    "max_steps",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("pack")
    parser.add_argument("dump")
    parser.add_argument("--accumulation", type=int, default=1, help="micro-batches in a step, on each replica")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--fsdp", action="store_true", help="FSDP2, applied by accelerate")
    parser.add_argument("--zero", type=int, help="DeepSpeed, at this stage")
    parser.add_argument("--ulysses", type=int, default=1, help="ranks that DeepSpeed splits each sequence over")
    parser.add_argument("--mesh", type=json.loads, default={}, help="a DistributedConfig, to shard while loading")
    parser.add_argument("--arguments", type=json.loads, default={}, help="more training arguments")
    return parser


def training_arguments(pack: Reference, flags: argparse.Namespace) -> dict[str, Any]:
    ranks_per_replica = flags.mesh.get("tp_size", 1) * flags.ulysses
    replicas = int(os.environ.get("WORLD_SIZE", 1)) // ranks_per_replica
    micro_batches = replicas * flags.accumulation
    arguments = {name: pack.options[name] for name in SHARED_OPTIONS}
    arguments |= {
        "per_device_train_batch_size": pack.options["global_batch_size"] // micro_batches,
        "gradient_accumulation_steps": flags.accumulation,
        "train_sampling_strategy": "sequential",
        "bf16": flags.bf16,
        "fsdp": flags.fsdp,
        "use_cpu": True,
        "logging_steps": 1,
        "output_dir": f"{flags.dump}-output",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if flags.zero is not None:
        arguments["deepspeed"] = deepspeed_config(flags.zero)
    if flags.ulysses > 1:
        attention = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
        parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=flags.ulysses, sp_handler=attention)
        arguments["parallelism_config"] = parallelism
    return arguments | flags.arguments


def deepspeed_config(stage: int) -> dict[str, Any]:
    """The Trainer fills in each "auto" from its own arguments."""
    return {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        # The default bucket would take gigabytes.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
    }


def load_model(pack: Reference, flags: argparse.Namespace) -> PreTrainedModel:
    settings: dict[str, Any] = {"dtype": torch.float32}
    if coefficient := pack.options["router_aux_loss_coef"]:
        settings["output_router_logits"] = True
        settings["router_aux_loss_coef"] = coefficient
    if flags.mesh:
        settings["distributed_config"] = DistributedConfig(**flags.mesh)
    return AutoModelForCausalLM.from_pretrained(pack.init, **settings)
