"""Take the suite through a DeepSpeed engine, which reduces, clips and schedules around torch's AdamW.

torchrun --nproc-per-node 2 driver.py SUITE DUMPS --zero 2 --set bf16.enabled=true
"""

import argparse
import json
from collections.abc import Iterable
from typing import Any

import deepspeed
import on_cpu
import torch
import torch.distributed as dist
import ulysses
from pipeline import as_pipeline
from state import State
from torch import Tensor
from transformers import AutoModelForCausalLM
from ulysses import NO_TARGET, Batch

from mpar.golden import Dump, Reference, cases
from mpar.golden.dump import PackStep

MICRO_BATCH_SIZE = 2
BUCKET_SIZE = 10_000  # elements: few enough that this small model fills several buckets


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("dumps")
    parser.add_argument("--zero", type=int, default=0, help="ZeRO's stage")
    parser.add_argument("--tp", type=int, default=1, help="AutoTP's degree")
    parser.add_argument("--sp", type=int, default=1, help="Ulysses' degree")
    parser.add_argument("--pp", type=int, default=1, help="ranks in a pipeline")
    parser.add_argument("--dualpipe", action="store_true", help="DualPipeV in place of 1F1B")
    parser.add_argument("--tiled_mlp", action="store_true", help="use TiledMLP")
    parser.add_argument("--tiled_loss", action="store_true", help="use TiledFusedLogitsLoss")
    parser.add_argument("--set", nargs="*", default=[], metavar="SECTION.KEY=JSON", help="more of DeepSpeed's config")
    return parser.parse_args()


def engine_config(flags: argparse.Namespace, accumulation_steps: int, max_grad_norm: float) -> dict[str, Any]:
    config = {
        "train_micro_batch_size_per_gpu": MICRO_BATCH_SIZE,
        "gradient_accumulation_steps": accumulation_steps,
        "gradient_clipping": max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own Adam would have to be compiled
        "zero_optimization": {
            "stage": flags.zero,
            "reduce_bucket_size": BUCKET_SIZE,
            "allgather_bucket_size": BUCKET_SIZE,
            "stage3_prefetch_bucket_size": BUCKET_SIZE,
            "stage3_param_persistence_threshold": 100,  # by default, weights this small would all stay whole
        },
    }
    if flags.tp > 1:
        config["tensor_parallel"] = {"autotp_size": flags.tp, "tp": {"tp_grain_size": 1}}
    for setting in flags.set:
        path, value = setting.split("=")
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = json.loads(value)
    return config


def micro_batches(step: PackStep, reader: int, readers: int) -> list[Batch]:
    """The samples of one of the ranks that read different data."""
    samples, seq = step.labels.shape
    positions = torch.arange(seq).repeat(samples, 1)  # packed documents bring their own
    whole = {"position_ids": positions, **step.inputs, "shift_labels": step.labels}
    own_rows = torch.arange(samples).chunk(readers)[reader]
    return [{key: tensor[rows] for key, tensor in whole.items()} for rows in own_rows.split(MICRO_BATCH_SIZE)]


class Training:
    """The pack's model inside an engine, and the loop that feeds it one step's micro-batches."""

    def __init__(self, flags: argparse.Namespace, pack: Reference) -> None:
        self.flags = flags
        self.llama = AutoModelForCausalLM.from_pretrained(pack.init, dtype=torch.float32, use_cache=False).train()
        for name, weight in self.llama.named_parameters():
            weight.requires_grad_(pack.rule_of(name) is not None)
        self.dp = dist.get_world_size() // (flags.tp * flags.sp * flags.pp)
        self.micro_batch_count = pack.options["global_batch_size"] // MICRO_BATCH_SIZE  # on all replicas together
        self.mean_targets = 0.0  # in a micro-batch of the current step

        self.sp_groups = ulysses.register(self.llama, flags.sp, MICRO_BATCH_SIZE)
        if flags.tiled_mlp:
            ulysses.tile_mlps(self.llama)
        model = self.llama
        if flags.pp > 1:
            model = as_pipeline(self.llama, flags.pp, flags.dualpipe, self.loss)

        def make_optimizer(_: Any) -> torch.optim.AdamW:
            """DeepSpeed calls this after AutoTP has replaced the layers."""
            return torch.optim.AdamW(pack.adamw_groups(weight for weight in model.parameters() if weight.requires_grad))

        config = engine_config(flags, self.micro_batch_count // self.dp, pack.options["max_grad_norm"])
        self.engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer, config=config, mpu=self.sp_groups)

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The model's own loss function, which AutoTP replaces when it splits the vocabulary."""
        vocab = self.llama.config.vocab_size
        labels = labels.contiguous()  # on a CPU, Ulysses' slice of them is a view
        return self.llama.loss_function(logits, None, vocab_size=vocab, shift_labels=labels, num_items_in_batch=1)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """DeepSpeed averages over micro-batches and replicas and sums over sp, which makes this the batch's mean."""
        return self.summed_loss(logits, labels) / self.mean_targets

    def take(self, step: PackStep) -> Tensor:
        """One optimizer step. Returns the whole batch's loss."""
        self.mean_targets = (step.labels != NO_TARGET).sum().item() / self.micro_batch_count
        for group in self.engine.optimizer.param_groups:
            group["lr"] = step.learning_rate
        if self.flags.pp > 1:
            batches = micro_batches(step, self.engine.grid.get_data_parallel_rank(), self.dp)
            return self.engine.train_batch((batch["input_ids"], batch["shift_labels"]) for batch in batches)
        batches = micro_batches(step, dist.get_rank() // self.flags.tp, self.dp * self.flags.sp)
        if self.sp_groups:
            batches = ulysses.split_sequences(batches, self.sp_groups)
        return self.accumulate(batches)

    def accumulate(self, batches: Iterable[Batch]) -> Tensor:
        total = torch.zeros(())
        for batch in batches:
            if self.flags.tiled_loss:
                loss = ulysses.tiled_loss(self.llama, batch, self.summed_loss) / self.mean_targets
            else:
                logits = self.engine(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits
                loss = self.loss(logits, batch["shift_labels"])
            total += loss.detach()
            self.engine.backward(loss)
            self.engine.step()  # which updates only after the last micro-batch
        dist.all_reduce(total)
        return total / (self.micro_batch_count * self.flags.tp)  # every tp rank computed the same loss


def train(flags: argparse.Namespace, pack: Reference, dump: Dump) -> None:
    training = Training(flags, pack)
    state = State(training.engine, training.llama, pack)
    state.record_gradients_at_each_step(dump)
    for step in pack.steps(torch.tensor):
        loss = training.take(step)
        dump.add("loss", loss.item())
        state.record_update(dump)
        dump.save(step.number)


if __name__ == "__main__":
    flags = parse_flags()
    on_cpu.start()
    for pack, dump in cases(flags.suite, flags.dumps):
        train(flags, pack, dump)
    on_cpu.finish()
