"""Take the suite through megatron-core: its GPTModel, DDP, pipeline schedules, optimizer and rate scheduler."""

import argparse
import json
from collections.abc import Callable, Iterator
from typing import Any

import on_cpu  # before megatron

# isort: split
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils
from model import build_chunk, transformer_config
from safetensors.numpy import load_file
from weights import Weight, record_gradients, record_state, weights_of

from mpar.golden import Dump, Reference, cases
from mpar.golden.dump import PackStep

MicroBatch = tuple[torch.Tensor, torch.Tensor]  # input_ids and labels, both [micro_batch, seq]
Report = dict[str, torch.Tensor]  # a micro-batch's summed cross-entropy, and its number of targets


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("dumps")
    parser.add_argument("--micro_batch", type=int, default=2, help="samples in each")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--virtual_pp", type=int, help="chunks on each stage, for the interleaved schedule")
    parser.add_argument("--ep", type=int, default=1)
    parser.add_argument("--expert_tp", type=int, help="default: --tp")
    parser.add_argument("--dispatcher", choices=("allgather", "alltoall"), default="allgather")
    parser.add_argument("--sequence_parallel", action="store_true")
    parser.add_argument("--distributed_optimizer", action="store_true")
    parser.add_argument("--recompute", action="store_true", help="every layer's activations")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--mean_of_means", action="store_true", help="Megatron's default: no per-token loss")
    parser.add_argument("--no_initialization", action="store_true", help="draw no weights, since they are loaded")
    return parser.parse_args()


def make_model(pack: Reference, flags: argparse.Namespace) -> tuple[list[DistributedDataParallel], list[Weight]]:
    model = json.loads((pack.init / "config.json").read_text())
    config = transformer_config(model, pack.options, flags)
    ddp_config = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=flags.distributed_optimizer
    )
    padding = -model["vocab_size"] % flags.tp
    chunks, weights = [], []
    for number in range(flags.virtual_pp) if flags.virtual_pp else [None]:
        chunk = build_chunk(config, model, model["vocab_size"] + padding, number)
        weights += weights_of(chunk, model)
        if config.bf16:
            chunk = Float16Module(config, chunk)
        chunks.append(DistributedDataParallel(config, ddp_config, chunk))
    return chunks, weights


def make_optimizer(options: dict[str, Any], chunks: list[DistributedDataParallel]) -> ChainedOptimizer:
    config = OptimizerConfig(
        lr=options["learning_rate"],
        min_lr=0.0,
        weight_decay=options["weight_decay"],
        adam_beta1=options["adam_beta1"],
        adam_beta2=options["adam_beta2"],
        adam_eps=options["adam_epsilon"],
        clip_grad=options["max_grad_norm"],
        bf16=chunks[0].config.bf16,
        params_dtype=chunks[0].config.params_dtype,
        use_distributed_optimizer=chunks[0].ddp_config.use_distributed_optimizer,
    )
    return get_megatron_optimizer(config, chunks)


def make_scheduler(options: dict[str, Any], optimizer: ChainedOptimizer) -> OptimizerParamScheduler:
    """It sets each group's weight decay as well as its rate."""
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=options["learning_rate"],
        min_lr=0.0,
        lr_warmup_steps=options["warmup_steps"],
        lr_decay_steps=options["max_steps"],
        lr_decay_style=options["lr_scheduler_type"],
        start_wd=options["weight_decay"],
        end_wd=options["weight_decay"],
        wd_incr_steps=options["max_steps"],
        wd_incr_style="constant",
    )


def own_micro_batches(step: PackStep, size: int) -> list[MicroBatch]:
    dp_group = parallel_state.get_data_parallel_group()
    input_ids = step.inputs["input_ids"].chunk(dp_group.size())[dp_group.rank()]  # [batch/dp, seq]
    labels = step.labels.chunk(dp_group.size())[dp_group.rank()]
    return list(zip(input_ids.split(size), labels.split(size), strict=True))


def forward_step(micro_batches: Iterator[MicroBatch], chunk: torch.nn.Module) -> tuple[torch.Tensor, Callable]:
    input_ids, labels = next(micro_batches)
    is_target = labels != -100

    def loss_function(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Report]:
        """Megatron is given a sum and a count, and does all the dividing."""
        total = token_losses[is_target].sum()
        count = is_target.sum(dtype=torch.int)
        return total, count, {"total": total.detach().clone(), "count": count}

    return chunk(input_ids, position_ids=None, attention_mask=None, labels=labels.clamp(min=0)), loss_function


def loss_term(step: PackStep, reports: list[Report], config: TransformerConfig, micro_batch: int) -> torch.Tensor:
    """This rank's term of the loss. megatron-core leaves the logged loss to its caller."""
    all_micro_batches = len(step.labels) // micro_batch
    term = torch.zeros((), dtype=torch.float64)
    if parallel_state.get_tensor_model_parallel_rank() == 0:  # every tp rank has the same cross-entropy
        for report in reports:
            if config.calculate_per_token_loss:
                term += report["total"] / (step.labels != -100).sum()
            else:
                term += report["total"] / report["count"] / all_micro_batches
    # The routers log their balance loss by layer, summed over micro-batches, and for this rank's tokens alone.
    for logged in moe_utils.get_moe_layer_wise_logging_tracker().values():
        term += config.moe_aux_loss_coeff * logged["values"].sum() / all_micro_batches
    moe_utils.clear_aux_losses_tracker()
    return term


def train(flags: argparse.Namespace, pack: Reference, dump: Dump) -> None:
    chunks, weights = make_model(pack, flags)
    init = load_file(pack.init / "model.safetensors")
    for weight in weights:
        weight.load(init)
    optimizer = make_optimizer(pack.options, chunks)
    scheduler = make_scheduler(pack.options, optimizer)
    forward_backward = get_forward_backward_func()

    for step in pack.steps(torch.tensor):
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        micro_batches = own_micro_batches(step, flags.micro_batch)
        reports = forward_backward(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in chunks],
            model=chunks,
            num_microbatches=len(micro_batches),
            seq_length=pack.options["seq_len"],
            micro_batch_size=flags.micro_batch,
        )
        dump.add("loss", loss_term(step, reports, chunks[0].config, flags.micro_batch), partial=True)
        record_gradients(dump, weights, optimizer)
        _, grad_norm, _ = optimizer.step()
        scheduler.step(increment=1)
        dump.add("grad_norm", grad_norm)
        record_state(dump, weights, optimizer)
        dump.save(step.number)


if __name__ == "__main__":
    flags = parse_flags()
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=flags.tp,
        pipeline_model_parallel_size=flags.pp,
        virtual_pipeline_model_parallel_size=flags.virtual_pp,
        expert_model_parallel_size=flags.ep,
        expert_tensor_parallel_size=flags.expert_tp,
    )
    for pack, dump in cases(flags.suite, flags.dumps):
        train(flags, pack, dump)
    on_cpu.leave()
