"""Take an untied Llama's golden pack through PyTorch's own parallelism on gloo, and write a candidate for each kind.

    torchrun --nproc-per-node 2 tools/torch_parallel_candidates.py PACK OUT [tp fsdp2 zero pipeline]

The model is transformers'. Gradients and moments are gathered by PyTorch's own means; FSDP2's state is also saved
with torch.distributed.checkpoint, to OUT/fsdp2-dcp, for convert_torch_dcp.py.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from stacks.pytorch.llama_chunk import Chunk, split_over_tp
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch_candidate import adamw_settings, all_rows, read_pack, summed_loss


def replicas(runner, inputs, labels):
    """Forward and backward for a wrapper that averages gradients over the ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    loss = summed_loss(runner(inputs.chunk(ranks)[rank]).logits, labels.chunk(ranks)[rank]) / (labels != -100).sum()
    (loss * ranks).backward()
    return all_rows(loss[None]).sum()


def tp(model, mesh, inputs, labels):
    for layer in model.model.layers:
        split_over_tp(layer, mesh)
    loss = summed_loss(model(inputs).logits, labels) / (labels != -100).sum()
    loss.backward()
    return loss.detach()


def fsdp2(model, mesh, inputs, labels):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return replicas(model, inputs, labels)


def zero(model, mesh, inputs, labels):
    return replicas(torch.nn.parallel.DistributedDataParallel(model), inputs, labels)


def pipeline(model, mesh, inputs, labels):
    rank, ranks, losses = dist.get_rank(), dist.get_world_size(), []
    stage = PipelineStage(Chunk(model, rank, ranks), rank, ranks, torch.device("cpu"))
    count = (labels != -100).sum()
    schedule = Schedule1F1B(stage, ranks, lambda logits, rows: summed_loss(logits, rows) / count, scale_grads=False)
    given = [inputs] if rank == 0 else []
    wanted = {"target": labels, "losses": losses} if rank == ranks - 1 else {}
    schedule.step(*given, **wanted)
    return all_rows(sum(losses, torch.zeros(1))).sum()


def everyones(tensors):
    """Whole, from whichever ranks have them."""
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(
        parts, {k: (v.full_tensor() if isinstance(v, DTensor) else v).detach() for k, v in tensors.items()}
    )
    return {key: value.contiguous().clone() for part in parts for key, value in part.items()}


def candidate(kind, mesh, pack, out):
    manifest, model, inputs, labels = read_pack(pack)
    loss = kind(model, mesh, inputs, labels)
    parameters = {name: p for name, p in model.named_parameters() if p.grad is not None}
    found = everyones({f"grad/{name}": p.grad for name, p in parameters.items()})
    norm = torch.stack([grad.double().norm() for grad in found.values()]).norm()
    for p in parameters.values():
        p.grad *= min(1.0, (manifest["options"]["max_grad_norm"] or torch.inf) / (norm.item() + 1e-6))
    groups, settings = adamw_settings(manifest, parameters.values())
    optimizer = (
        ZeroRedundancyOptimizer(groups, torch.optim.AdamW, **settings)
        if kind is zero
        else torch.optim.AdamW(groups, **settings)
    )
    optimizer.step()
    moments, state = getattr(optimizer, "optim", optimizer).state, {}
    for name, p in parameters.items():
        state |= {
            f"param/{name}": p,
            **{f"{key}/{name}": moments[p][key] for key in ("exp_avg", "exp_avg_sq") if p in moments},
        }
    if kind is fsdp2:
        dcp.save(state, checkpoint_id=out / "fsdp2-dcp")
    found |= everyones(state) | {"loss": loss, "grad_norm": norm}
    if dist.get_rank() == 0:
        save_file(found, out / f"{kind.__name__}.safetensors")


if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in (tp, fsdp2, zero, pipeline)}
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= kinds.keys():
        sys.exit(__doc__)
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    Path(sys.argv[2]).mkdir(exist_ok=True)
    for name in sys.argv[3:] or kinds:
        candidate(kinds[name], mesh, Path(sys.argv[1]), Path(sys.argv[2]))
    dist.barrier()
    os._exit(0)  # gloo's threads now and then abort the interpreter as it shuts down
