"""Take one case through transformers' Trainer under DeepSpeed, whose flat shards `golden record` cannot see."""

import argparse
from typing import Any

import on_cpu
import torch
from accelerate import DistributedType, ParallelismConfig, PartialState
from accelerate.utils import DeepSpeedSequenceParallelConfig
from state import State
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from ulysses import unshifted

from mpar.golden import cases

SAME_NAMES = ("max_steps", "learning_rate", "weight_decay", "adam_epsilon", "max_grad_norm")
ACCUMULATION = 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suite")
parser.add_argument("dumps")
parser.add_argument("--zero", type=int, required=True, help="ZeRO's stage")
parser.add_argument("--sp", type=int, default=1, help="Ulysses' degree")
flags = parser.parse_args()
((pack, dump),) = cases(flags.suite, flags.dumps)
steps = list(pack.steps(torch.tensor))


class Recorder(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.state = State(trainer.model_wrapped, model, pack)
        self.state.record_gradients_at_each_step(dump)

    def on_step_end(self, _: Any, progress: Any, control: Any, **__: Any) -> None:
        self.state.record_update(dump)
        dump.save(progress.global_step)
        control.should_training_stop = progress.global_step == len(steps)


settings = {name: pack.options[name] for name in SAME_NAMES}
if flags.sp > 1:
    attention = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    settings["parallelism_config"] = ParallelismConfig(sp_backend="deepspeed", sp_size=flags.sp, sp_handler=attention)
config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
config["zero_optimization"] = {"stage": flags.zero, "reduce_bucket_size": 10_000}  # the default takes gigabytes

# The arguments come before the model, which ZeRO-3 then shards while it loads.
arguments = TrainingArguments(
    per_device_train_batch_size=len(steps[0].labels) * flags.sp // (dump.ranks * ACCUMULATION),
    gradient_accumulation_steps=ACCUMULATION,
    train_sampling_strategy="sequential",
    deepspeed=config,
    use_cpu=True,
    save_strategy="no",
    report_to="none",
    **settings,
)
on_cpu.start()
PartialState().distributed_type = DistributedType.DEEPSPEED  # which accelerate sets only on an accelerator
model = AutoModelForCausalLM.from_pretrained(pack.init, dtype=torch.float32)

rows = []
for step in steps:
    positions = torch.arange(step.labels.shape[1]).expand_as(step.labels)
    batch = unshifted({"position_ids": positions, **step.inputs, "shift_labels": step.labels}, flags.sp)
    rows += [{key: tensor[row] for key, tensor in batch.items()} for row in range(len(positions))]
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Recorder()])
trainer.train()
on_cpu.finish()
