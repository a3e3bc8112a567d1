"""Take a golden pack through transformers' Trainer under DeepSpeed, and record what it computes."""

import argparse
import os
import sys
from typing import Any

import deepspeed
import torch
from accelerate import DistributedType, ParallelismConfig, PartialState
from accelerate.utils import DeepSpeedSequenceParallelConfig
from recorder import Recorder
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from mpar.golden import Dump, Reference

IGNORE = -100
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


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack")
    parser.add_argument("dump")
    parser.add_argument("--zero", type=int, required=True, help="DeepSpeed's stage")
    parser.add_argument("--accumulation", type=int, default=1, help="micro-batches in a step, on each replica")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--ulysses", type=int, default=1, help="ranks that DeepSpeed splits each sequence over")
    return parser.parse_args()


def training_arguments(pack: Reference, flags: argparse.Namespace) -> TrainingArguments:
    replicas = int(os.environ["WORLD_SIZE"]) // flags.ulysses
    settings = {name: pack.options[name] for name in SHARED_OPTIONS}
    if flags.ulysses > 1:
        attention = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
        parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=flags.ulysses, sp_handler=attention)
        settings["parallelism_config"] = parallelism
    return TrainingArguments(
        per_device_train_batch_size=pack.options["global_batch_size"] // (replicas * flags.accumulation),
        gradient_accumulation_steps=flags.accumulation,
        train_sampling_strategy="sequential",
        bf16=flags.bf16,
        deepspeed=deepspeed_config(flags.zero),
        use_cpu=True,
        logging_steps=1,
        output_dir=f"{flags.dump}-output",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )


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


def start_deepspeed_on_cpu() -> None:
    """Call this after the training arguments are made, which start the process group."""
    # DeepSpeed would spend minutes compiling an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # accelerate takes these two steps itself only on an accelerator.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    PartialState().distributed_type = DistributedType.DEEPSPEED


def padded_rows(pack: Reference) -> list[dict[str, torch.Tensor]]:
    """A pack's labels are already shifted, and the Trainer's models shift them again. One more column undoes that."""
    rows = []
    for step in pack.steps(torch.tensor):
        for tokens, targets in zip(step.inputs["input_ids"], step.labels, strict=True):  # each [seq]
            row = {
                "input_ids": torch.cat([tokens, torch.tensor([0])]),  # [seq + 1], like the others
                "labels": torch.cat([torch.tensor([IGNORE]), targets]),
                "position_ids": torch.arange(len(tokens) + 1),  # Ulysses requires them
                "attention_mask": torch.cat([torch.ones_like(tokens), torch.tensor([0])]),
            }
            rows.append(row)
    return rows


def main() -> None:
    flags = parse_flags()
    pack = Reference(flags.pack)
    # The arguments come before the model, which ZeRO-3 then shards while it loads.
    arguments = training_arguments(pack, flags)
    start_deepspeed_on_cpu()
    model = AutoModelForCausalLM.from_pretrained(pack.init, dtype=torch.float32)
    trainer = Trainer(model, arguments, train_dataset=padded_rows(pack))
    trainer.add_callback(Recorder(trainer, Dump(flags.dump)))
    trainer.train()
    # accelerate can drop a plugin without a word, so the log says what really ran.
    print("Trained", type(trainer.model_wrapped).__name__, "under", trainer.accelerator.distributed_type)
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort a process during Python's own shutdown


if __name__ == "__main__":
    main()
