"""A user's script for PyTorch's own parallelism. It does not import mpar; `golden record` runs it."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from llama_chunk import Chunk, split_over_tp
from safetensors.torch import load_file
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

MICRO_BATCHES = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", type=Path, help="one of the suite's, for its model and batches")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--schedule", default="1F1B", help="PyTorch's name for it")
parser.add_argument("--fsdp", action="store_true", help="the data replicas use FSDP2, and not DDP")
parser.add_argument("--keep_gathered", action="store_true", help="FSDP2 does not reshard after forward")
parser.add_argument("--zero", action="store_true", help="ZeroRedundancyOptimizer")
parser.add_argument("--bfloat16", action="store_true", help="FSDP2's mixed precision")
flags = parser.parse_args()

dist.init_process_group("gloo")
replicas = dist.get_world_size() // flags.pp // flags.tp
mesh = dist.init_device_mesh("cpu", (flags.pp, replicas, flags.tp), mesh_dim_names=("pp", "dp", "tp"))
replica, stage = mesh.get_local_rank("dp"), mesh.get_local_rank("pp")
llama = AutoModelForCausalLM.from_pretrained(flags.case / "init", dtype=torch.float32).train()
batches = [load_file(flags.case / f"step-{number}.safetensors") for number in (1, 2, 1)]

schedule_class = get_schedule_class(flags.schedule)
if issubclass(schedule_class, PipelineScheduleSingle):
    indices, count = [stage], flags.pp  # this rank's chunks, and how many there are
elif flags.schedule in ("ZBVZeroBubble", "DualPipeV"):
    indices, count = [stage, 2 * flags.pp - 1 - stage], 2 * flags.pp
else:
    indices, count = [stage, stage + flags.pp], 2 * flags.pp


def parallelized(chunk: Chunk) -> torch.nn.Module:
    layers = list(chunk.model.layers.values())
    if flags.tp > 1:
        for layer in layers:
            split_over_tp(layer, mesh["tp"])
    if flags.fsdp:
        policy = MixedPrecisionPolicy(torch.bfloat16 if flags.bfloat16 else None, reduce_dtype=torch.float32)
        reshards = False if flags.keep_gathered else None  # None is its default
        for module in (*layers, chunk):
            fully_shard(module, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=reshards)
    elif replicas > 1:
        return DistributedDataParallel(chunk, process_group=mesh.get_group("dp"))
    return chunk


def make_stage(chunk: torch.nn.Module, index: int) -> PipelineStage:
    """A stage is told its shapes. Left to find them, it makes a trial backward, after which DDP fails an assertion."""
    tokens = batches[0]["input_ids"].chunk(replicas * MICRO_BATCHES)[0]
    hidden = torch.zeros(*tokens.shape, llama.config.hidden_size, requires_grad=True)
    logits = torch.zeros(*tokens.shape, llama.config.vocab_size, requires_grad=True)
    arriving = tokens if index == 0 else hidden
    leaving = logits if index == count - 1 else hidden
    return PipelineStage(chunk, index, count, torch.device("cpu"), arriving, leaving, group=mesh.get_group("pp"))


def loss_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


chunks = torch.nn.ModuleList(parallelized(Chunk(llama, index, count)) for index in indices)
weights = list(chunks.parameters())
optimizer = ZeroRedundancyOptimizer(weights, torch.optim.AdamW) if flags.zero else torch.optim.AdamW(weights)
stages = [make_stage(chunk, index) for chunk, index in zip(chunks, indices, strict=True)]
schedule = schedule_class(stages if len(stages) > 1 else stages[0], MICRO_BATCHES, loss_of)

for batch in batches:
    inputs = [batch["input_ids"].chunk(replicas)[replica]] if 0 in indices else []
    schedule.step(*inputs, target=batch["labels"].chunk(replicas)[replica] if count - 1 in indices else None)
    optimizer.step()
    optimizer.zero_grad()
