"""A user's script for transformers' Trainer or TRL's SFTTrainer. It does not import mpar; `golden record` runs it."""

import argparse
import json
import os
import random

import torch
from accelerate import DistributedType, PartialState
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)
from transformers.distributed import DistributedConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", help="one of the suite's, of which only the model is used")
parser.add_argument("--sft", action="store_true", help="TRL's trainer")
parser.add_argument("--accumulation", type=int, default=1, help="micro-batches in a step, on each replica")
parser.add_argument("--balance", type=float, default=0.0, help="the weight of the experts' balance loss")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--fsdp", action="store_true", help="FSDP2, applied by accelerate")
parser.add_argument("--mesh", type=json.loads, default={}, help="a DistributedConfig, to shard while loading")
parser.add_argument("--arguments", type=json.loads, default={}, help="more training arguments")
flags = parser.parse_args()

replicas = int(os.environ.get("WORLD_SIZE", 1)) // flags.mesh.get("tp_size", 1)
settings = {
    "per_device_train_batch_size": 8 // (replicas * flags.accumulation),
    "gradient_accumulation_steps": flags.accumulation,
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "bf16": flags.bf16,
    "fsdp": flags.fsdp,
    "use_cpu": True,
    "output_dir": "output",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    **flags.arguments,
}
if flags.sft:
    from trl import SFTConfig, SFTTrainer

    settings = {"max_length": 24, "router_aux_loss_coef": flags.balance} | settings
    trainer_class, arguments = SFTTrainer, SFTConfig(**settings)
else:
    trainer_class, arguments = Trainer, TrainingArguments(**settings)
if flags.fsdp or flags.mesh:
    # On CPU ranks accelerate passes over an FSDP plugin, and refuses tensor parallelism.
    # The device stays the CPU, and the backend stays gloo.
    PartialState().distributed_type = DistributedType.MULTI_GPU

loading = {"distributed_config": DistributedConfig(**flags.mesh)} if flags.mesh else {}
if flags.balance and not flags.sft:
    loading |= {"output_router_logits": True, "router_aux_loss_coef": flags.balance}
model = AutoModelForCausalLM.from_pretrained(f"{flags.case}/init", dtype=torch.float32, **loading)

# Documents of random ids and lengths. The tokenizer only names the padding.
draw = random.Random(0)
documents = [draw.choices(range(1, model.config.vocab_size), k=draw.randint(4, 16)) for _ in range(128)]
rows = Dataset.from_list([{"input_ids": ids, "labels": ids} for ids in documents])
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"<pad>": 0})), pad_token="<pad>")
collator = None if flags.sft else DataCollatorForSeq2Seq(tokenizer)
trainer_class(model, arguments, collator, rows, processing_class=tokenizer).train()
