"""Take a pack through PyTorch's own parallelism: DDP, FSDP2, DTensor's tp, sharded AdamW and its pipeline schedules."""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from llama_chunk import Chunk, split_over_tp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from mpar.golden import Dump, Reference

MICRO_BATCHES = 4
V_SCHEDULES = ("ZBVZeroBubble", "DualPipeV")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack")
    parser.add_argument("dump")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--schedule", default="1F1B", help="PyTorch's name for it")
    parser.add_argument("--fsdp", action="store_true", help="the data replicas use FSDP2, and not DDP")
    parser.add_argument("--keep_gathered", action="store_true", help="FSDP2 does not reshard after forward")
    parser.add_argument("--zero", action="store_true", help="ZeroRedundancyOptimizer")
    parser.add_argument("--bfloat16", action="store_true", help="FSDP2's mixed precision")
    return parser.parse_args()


def parallelize(chunk: Chunk, mesh: DeviceMesh, flags: argparse.Namespace) -> torch.nn.Module:
    layers = list(chunk.model.layers.values())
    if flags.tp > 1:
        for layer in layers:
            split_over_tp(layer, mesh["tp"])
    if flags.fsdp:
        policy = MixedPrecisionPolicy(torch.bfloat16 if flags.bfloat16 else None, reduce_dtype=torch.float32)
        reshards = False if flags.keep_gathered else None  # None is its default
        for module in (*layers, chunk):
            fully_shard(module, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=reshards)
    elif mesh["dp"].size() > 1:
        return DistributedDataParallel(chunk, process_group=mesh.get_group("dp"))
    return chunk


def own_chunks(mesh: DeviceMesh, schedule: str) -> tuple[list[int], int]:
    """The chunks that this rank holds, and how many there are."""
    stage = mesh.get_local_rank("pp")
    stages = mesh["pp"].size()
    if issubclass(get_schedule_class(schedule), PipelineScheduleSingle):
        return [stage], stages
    if schedule in V_SCHEDULES:
        return [stage, 2 * stages - 1 - stage], 2 * stages
    return [stage, stage + stages], 2 * stages


def make_stage(
    chunk: torch.nn.Module, index: int, count: int, pack: Reference, config: Any, mesh: DeviceMesh
) -> PipelineStage:
    """A stage is told its shapes. Left to find them, it makes a trial backward, after which DDP fails an assertion."""
    rows = pack.options["global_batch_size"] // mesh["dp"].size() // MICRO_BATCHES
    tokens = torch.zeros(rows, pack.options["seq_len"], dtype=torch.int64)
    hidden = torch.zeros(*tokens.shape, config.hidden_size, requires_grad=True)
    logits = torch.zeros(*tokens.shape, config.vocab_size, requires_grad=True)
    arriving = tokens if index == 0 else hidden
    leaving = logits if index == count - 1 else hidden
    return PipelineStage(chunk, index, count, torch.device("cpu"), arriving, leaving, group=mesh.get_group("pp"))


def gradient_norm(model: torch.nn.Module, mesh: DeviceMesh) -> torch.Tensor:
    """PyTorch's own clip knows neither pipelines nor a mixture of DTensors and plain tensors."""
    squares = torch.zeros(())
    for grad in (parameter.grad for parameter in model.parameters() if parameter.grad is not None):
        norm = torch.linalg.vector_norm(grad)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        squares += norm**2
    dist.all_reduce(squares, group=mesh.get_group("pp"))
    return squares.sqrt()


def main() -> None:
    flags = parse()
    pack = Reference(flags.pack)
    dump = Dump(flags.dump)
    dist.init_process_group("gloo")
    replicas = dist.get_world_size() // flags.pp // flags.tp
    mesh = dist.init_device_mesh("cpu", (flags.pp, replicas, flags.tp), mesh_dim_names=("pp", "dp", "tp"))
    replica = mesh.get_local_rank("dp")

    llama = AutoModelForCausalLM.from_pretrained(pack.init, dtype=torch.float32).train()
    indices, count = own_chunks(mesh, flags.schedule)
    chunks = torch.nn.ModuleList(parallelize(Chunk(llama, index, count), mesh, flags) for index in indices)
    groups = pack.adamw_groups(chunks.parameters())
    if flags.zero:
        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW)
    else:
        optimizer = torch.optim.AdamW(groups)

    def scaled_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """PyTorch averages over micro-batches and replicas. Scaled so, that gives one mean over all the targets."""
        summed = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return summed * MICRO_BATCHES * replicas / targets

    stages = [make_stage(chunk, n, count, pack, llama.config, mesh) for chunk, n in zip(chunks, indices, strict=True)]
    schedule_class = get_schedule_class(flags.schedule)
    schedule = schedule_class(stages if len(stages) > 1 else stages[0], MICRO_BATCHES, scaled_loss)

    for step in pack.steps(torch.tensor):
        targets = (step.labels != -100).sum()
        inputs = [step.inputs["input_ids"].chunk(replicas)[replica]] if 0 in indices else []
        if count - 1 in indices:
            losses: list[torch.Tensor] = []
            schedule.step(*inputs, target=step.labels.chunk(replicas)[replica], losses=losses)
            dump.add("loss", sum(losses) / MICRO_BATCHES / replicas / flags.tp, partial=True)
        else:
            schedule.step(*inputs)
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
            dump.add_state(chunk, optimizer.optim if flags.zero else optimizer)
        dump.save(step.number)

    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort the interpreter as it shuts down


if __name__ == "__main__":
    main()
