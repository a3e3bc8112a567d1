"""Take the suite through Paddle's fleet, on gloo.

python -m paddle.distributed.launch --host 127.0.0.1 --nproc_per_node 2 driver.py SUITE DUMPS --pp 2
"""

import argparse
import os
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import on_cpu
import paddle
import paddle.nn.functional as F
from model import EMBEDDING, Source, describe_layers
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from recorder import Recorder

from mpar.golden import Dump, Reference, cases

BATCH, MICRO_BATCH_SIZE = 8, 2
NO_TARGET = -100


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("dumps")
    for degree in ("dp", "tp", "pp", "sharding"):
        parser.add_argument(f"--{degree}", type=int, default=1)
    parser.add_argument("--pipeline_layer", action="store_true", help="a PipelineLayer even with one stage")
    parser.add_argument("--main_grad", action="store_true", help="accumulate in main_grad, as mixed precision does")
    parser.add_argument("--pp_option", action="append", default=[], help="one of pp_configs to turn on")
    parser.add_argument("--mark_tied_copy", action="store_true", help="set is_firstly_shared, which Paddle fails to")
    return parser.parse_args()


def start_fleet(arguments: argparse.Namespace) -> None:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": arguments.dp,
        "mp_degree": arguments.tp,
        "pp_degree": arguments.pp,
        "sharding_degree": arguments.sharding,
        "mp_configs": {"need_broadcast_data": False},  # every rank reads the pack
        "pp_configs": dict.fromkeys(arguments.pp_option, True),
    }
    strategy.pipeline_configs = {
        "accumulate_steps": BATCH // (arguments.dp * arguments.sharding * MICRO_BATCH_SIZE),
        "micro_batch_size": MICRO_BATCH_SIZE,
        "enable_partial_send_recv": False,  # gloo has no partial send
    }
    fleet.init(is_collective=True, strategy=strategy)


@dataclass
class Loss:
    """Fleet averages over micro-batches and replicas, so each divides by the mean count of targets, not its own."""

    mean_targets: float = 1.0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / self.mean_targets


def make_adamw(options: dict[str, Any], parameters: list[Tensor]) -> paddle.optimizer.AdamW:
    matrices = {parameter.name for parameter in parameters if parameter.ndim == 2}
    return paddle.optimizer.AdamW(
        parameters=parameters,
        beta1=options["adam_beta1"],
        beta2=options["adam_beta2"],
        epsilon=options["adam_epsilon"],
        weight_decay=options["weight_decay"],
        apply_decay_param_fun=lambda name: name in matrices,
        grad_clip=nn.ClipGradByGlobalNorm(options["max_grad_norm"]),
    )


def train_plain_layer(model: nn.Layer, optimizer: Any, loss_of: Loss, inputs: Tensor, labels: Tensor) -> Tensor:
    """What `train_batch` does for a PipelineLayer."""
    count = len(inputs) // MICRO_BATCH_SIZE
    total = paddle.zeros([])
    for number, (micro_inputs, micro_labels) in enumerate(zip(inputs.chunk(count), labels.chunk(count), strict=True)):
        waits = isinstance(model, paddle.DataParallel) and number < count - 1
        with model.no_sync() if waits else nullcontext():
            loss = loss_of(model(micro_inputs), micro_labels) / count
            loss.backward()
        total += loss.detach()
    optimizer.step()
    optimizer.clear_grad()
    return total


def train(arguments: argparse.Namespace, pack: Reference, dump: Dump) -> None:
    replicas = arguments.dp * arguments.sharding
    groups = fleet.get_hybrid_communicate_group()
    replica = groups.get_data_parallel_rank() * arguments.sharding + groups.get_sharding_parallel_rank()

    source, loss_of = Source(pack.init), Loss()
    layers = describe_layers(source)
    is_pipeline = arguments.pp > 1 or arguments.pipeline_layer
    if is_pipeline:
        model = PipelineLayer(layers, topology=groups.topology(), loss_fn=loss_of, seg_method="layer:Block")
    else:
        model = nn.Sequential(*[layer.build_layer() for layer in layers])
    if arguments.mark_tied_copy and source.config["tie_word_embeddings"]:
        source.parameters[EMBEDDING].is_firstly_shared = groups.get_stage_id() == 0

    optimizer = adamw = make_adamw(pack.options, model.parameters())
    if arguments.main_grad:
        MixPrecisionLayer(model)  # it puts hooks on the parameters
        optimizer = MixPrecisionOptimizer(adamw)
    if dump.ranks > 1:  # in one process, it refuses anything but a PipelineLayer
        model = fleet.distributed_model(model)
    optimizer = fleet.distributed_optimizer(optimizer)
    recorder = Recorder(dump, source, adamw)

    for step in pack.steps():
        inputs = paddle.to_tensor(step.inputs["input_ids"]).chunk(replicas)[replica]  # [batch/replicas, seq]
        labels = paddle.to_tensor(step.labels).chunk(replicas)[replica]
        loss_of.mean_targets = int((step.labels != NO_TARGET).sum()) / (BATCH // MICRO_BATCH_SIZE)
        adamw.set_lr(step.learning_rate)
        if is_pipeline:
            loss = model.train_batch([inputs, labels], optimizer)
        else:
            loss = train_plain_layer(model, optimizer, loss_of, inputs, labels)
        # Every rank has its replica's loss, so the batch's is the mean over the ranks.
        dump.add("loss", loss.reshape([]) / dump.ranks, partial=True)
        recorder.add_state()
        dump.save(step.number)


if __name__ == "__main__":
    arguments = parse_arguments()
    on_cpu.install()
    start_fleet(arguments)
    for pack, dump in cases(arguments.suite, arguments.dumps):
        train(arguments, pack, dump)
    if dump.ranks > 1:
        paddle.distributed.barrier()  # rank 0 holds the store, so it must not leave first
    os._exit(0)  # several models' fused buffers crash the interpreter as it shuts down
