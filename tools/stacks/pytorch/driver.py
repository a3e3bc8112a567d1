"""Take the suite through PyTorch's pipeline schedules, over DDP or FSDP2.

`golden record` judges PyTorch's other parallelism, but cannot follow a backward that a schedule splits in two.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from llama_chunk import Chunk
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from mpar.golden import Dump, Reference, cases

STAGES, CHUNKS, MICRO_BATCHES = 2, 4, 4
V_SCHEDULES = ("ZBVZeroBubble", "DualPipeV")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("dumps")
    parser.add_argument("--schedule", default="ZBVZeroBubble", help="PyTorch's name for one with two chunks a stage")
    parser.add_argument("--fsdp", action="store_true", help="the data replicas use FSDP2, and not DDP")
    parser.add_argument("--keep_gathered", action="store_true", help="FSDP2 does not reshard after forward")
    return parser.parse_args()


def parallelize(chunk: Chunk, mesh: DeviceMesh, flags: argparse.Namespace) -> torch.nn.Module:
    if flags.fsdp:
        reshards = False if flags.keep_gathered else None  # None is its default
        for module in (*chunk.model.layers.values(), chunk):
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=reshards)
    elif mesh["dp"].size() > 1:
        return DistributedDataParallel(chunk, process_group=mesh.get_group("dp"))
    return chunk


def make_stage(chunk: torch.nn.Module, index: int, pack: Reference, config: Any, mesh: DeviceMesh) -> PipelineStage:
    """A stage is told its shapes. Left to find them, it makes a trial backward, after which DDP fails an assertion."""
    rows = pack.options["global_batch_size"] // mesh["dp"].size() // MICRO_BATCHES
    tokens = torch.zeros(rows, pack.options["seq_len"], dtype=torch.int64)
    hidden = torch.zeros(*tokens.shape, config.hidden_size, requires_grad=True)
    logits = torch.zeros(*tokens.shape, config.vocab_size, requires_grad=True)
    arriving = tokens if index == 0 else hidden
    leaving = logits if index == CHUNKS - 1 else hidden
    return PipelineStage(chunk, index, CHUNKS, torch.device("cpu"), arriving, leaving, group=mesh.get_group("pp"))


def gradient_norm(model: torch.nn.Module, mesh: DeviceMesh) -> torch.Tensor:
    """PyTorch's own clip knows nothing of pipelines."""
    squares = torch.zeros(())
    for grad in (parameter.grad for parameter in model.parameters() if parameter.grad is not None):
        norm = torch.linalg.vector_norm(grad)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        squares += norm**2
    dist.all_reduce(squares, group=mesh.get_group("pp"))
    return squares.sqrt()


def train(flags: argparse.Namespace, mesh: DeviceMesh, pack: Reference, dump: Dump) -> None:
    replicas, replica, stage = mesh["dp"].size(), mesh.get_local_rank("dp"), mesh.get_local_rank("pp")
    llama = AutoModelForCausalLM.from_pretrained(pack.init, dtype=torch.float32).train()
    indices = [stage, CHUNKS - 1 - stage if flags.schedule in V_SCHEDULES else stage + STAGES]
    chunks = torch.nn.ModuleList(parallelize(Chunk(llama, index, CHUNKS), mesh, flags) for index in indices)
    optimizer = torch.optim.AdamW(pack.adamw_groups(chunks.parameters()))

    def scaled_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """PyTorch averages over micro-batches and replicas. Scaled so, that gives one mean over all the targets."""
        summed = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return summed * MICRO_BATCHES * replicas / targets

    stages = [make_stage(chunk, n, pack, llama.config, mesh) for chunk, n in zip(chunks, indices, strict=True)]
    schedule = get_schedule_class(flags.schedule)(stages, MICRO_BATCHES, scaled_loss)

    for step in pack.steps(torch.tensor):
        targets = (step.labels != -100).sum()
        inputs = [step.inputs["input_ids"].chunk(replicas)[replica]] if 0 in indices else []
        labels = step.labels.chunk(replicas)[replica] if CHUNKS - 1 in indices else None
        schedule.step(*inputs, target=labels)
        for chunk in chunks:
            dump.add_gradients(chunk)

        norm = gradient_norm(chunks, mesh)
        dump.add("grad_norm", norm)
        torch.nn.utils.clip_grads_with_norm_(chunks.parameters(), pack.options["max_grad_norm"], norm, foreach=False)
        for group in optimizer.param_groups:
            group["lr"] = step.learning_rate
        optimizer.step()
        optimizer.zero_grad()
        for chunk in chunks:
            dump.add_state(chunk, optimizer)
        dump.save(step.number)


if __name__ == "__main__":
    flags = parse()
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (STAGES, dist.get_world_size() // STAGES), mesh_dim_names=("pp", "dp"))
    for pack, dump in cases(flags.suite, flags.dumps):
        train(flags, mesh, pack, dump)
    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort the interpreter as it shuts down
