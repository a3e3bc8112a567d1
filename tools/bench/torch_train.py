"""PyTorch's side of the benchmark: one rank of training, set up as a PyTorch user would for speed.

scaled_dot_product_attention and fused AdamW throughout. dp is DDP, shard adds ZeroRedundancyOptimizer, tp is
DTensor with a parallel loss, and pp is torch.distributed.pipelining's 1F1B. DDP and ZeroRedundancyOptimizer do
not take DTensors, so beside tp or pp the replicas all-reduce one flat buffer instead. zero 3 is FSDP2.
"""

import contextlib
import json
import os
import resource
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_gpt2
import torch_llama
from torch import nn


def shard_fully(model: nn.Module, ranks: int) -> None:
    """Loading held the whole model, which FSDP2 need not do. So on Linux the peak of memory starts again here."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (ranks,))
    for module in (*model.h.values(), model):
        fully_shard(module, mesh=mesh)
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def main(s):
    rank, config = int(os.environ["RANK"]), SimpleNamespace(**json.loads((Path(s.folder) / "config.json").read_text()))
    replicas, mesh = s.ranks // (s.tp * s.pp), None
    replica, stage, tp_rank = map(int, np.unravel_index(rank, (replicas, s.pp, s.tp)))
    if s.ranks > 1:
        dist.init_process_group("gloo", init_method=f"file://{s.out}/store", rank=rank, world_size=s.ranks)
    if s.tp * s.pp > 1:
        mesh = dist.init_device_mesh("cpu", (replicas, s.pp, s.tp), mesh_dim_names=("dp", "pp", "tp"))
    if config.model_type == "gpt2":
        ends = np.cumsum([0, *(map(int, s.pp_split.split(",")) if s.pp_split else [config.n_layer // s.pp] * s.pp)])
        model = torch_gpt2.build(s, config, range(ends[stage], ends[stage + 1]), mesh["tp"] if s.tp > 1 else None)
    else:
        model = torch_llama.Llama(config, Path(s.folder))
    runner = model
    if s.zero == 3:
        shard_fully(model, s.ranks)
    parameters, groups = list(model.parameters()), {}
    for p in parameters:
        decay = s.weight_decay if p.ndim > 1 else 0.0
        group = groups.setdefault((type(p), p.ndim), {"params": [], "weight_decay": decay})
        group["params"].append(p)
    if s.shard > 1 and not mesh and s.zero == 1:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(list(groups.values()), torch.optim.AdamW, lr=s.learning_rate, fused=True)
    else:
        optimizer = torch.optim.AdamW(groups.values(), lr=s.learning_rate, fused=True)
    if replicas > 1 and not mesh and s.zero == 1:
        runner = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    micro_batches, scope = s.batch // replicas // (s.micro_batch or s.batch // replicas), contextlib.nullcontext
    if s.tp > 1:
        from torch.distributed.tensor import DTensor, Shard
        from torch.distributed.tensor.parallel import loss_parallel as scope

    def loss_of(logits, targets):
        if s.tp > 1 and s.pp > 1:
            logits = DTensor.from_local(logits, mesh["tp"], [Shard(2)])
        return local(F.cross_entropy(logits.flatten(0, 1), targets.flatten())) / micro_batches

    def forward(inputs, targets):
        with torch.autocast(s.device, torch.bfloat16, enabled=s.dtype == "bfloat16"):
            return loss_of(runner(inputs), targets)

    forward = torch.compile(forward) if s.compiled else forward
    if s.pp > 1:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        piece = PipelineStage(model, stage, s.pp, torch.device("cpu"), group=mesh["pp"].get_group())
        schedule = Schedule1F1B(piece, micro_batches, loss_of, scale_grads=False)

    def finish_gradients():
        """Sum the tied weight over the two stages and everything over the replicas, and clip."""
        if not mesh:
            return nn.utils.clip_grad_norm_(parameters, s.max_grad_norm, foreach=True)
        for p in parameters:  # an embedding's gradient comes out replicated
            if local(p) is not p and p.grad.placements != p.placements:
                p.grad = p.grad.redistribute(placements=p.placements)
        grads = [local(p.grad) for p in parameters]
        if s.pp > 1:
            dist.all_reduce(local((model.wte if model.first else model.head).weight.grad), group=mesh["pp"].get_group())
        if replicas > 1:
            dist.all_reduce(
                flat := torch.cat([g.flatten() for g in grads]).div_(replicas), group=mesh["dp"].get_group()
            )
            torch._foreach_copy_(
                grads, [f.view_as(g) for f, g in zip(flat.split([g.numel() for g in grads]), grads, strict=True)]
            )
        is_copy = [(tp_rank and local(p) is p) or (tp_rank and not p.placements[0].is_shard()) for p in parameters]
        counted = [
            g
            for g, p, copy in zip(grads, parameters, is_copy, strict=True)
            if not copy and not (stage and p is model.head.weight)
        ]
        dist.all_reduce(squares := nn.utils.get_total_norm(counted, foreach=True).square() / replicas)
        torch._foreach_mul_(grads, (s.max_grad_norm / (squares.sqrt() + 1e-6)).clamp(max=1))

    tokens = torch.from_numpy(np.load(Path(s.folder) / "tokens.npy")).to(s.device)
    windows = tokens.unfold(0, s.seq_len + 1, s.seq_len)
    report = {"started": time.time(), "seconds": []}
    for step in range(s.steps):
        began, losses = time.perf_counter(), []
        rows = windows[step * s.batch : (step + 1) * s.batch].chunk(replicas)[replica]
        with scope():
            if s.pp > 1 and model.first:
                schedule.step(rows[:, :-1].contiguous())
            elif s.pp > 1:
                schedule.step(target=rows[:, 1:].contiguous(), losses=losses, return_outputs=False)
            else:
                for micro in rows.chunk(micro_batches):
                    losses.append(forward(micro[:, :-1], micro[:, 1:]))
                    losses[-1].backward()
        finish_gradients()
        optimizer.step()
        optimizer.zero_grad()
        loss = sum((value.detach() for value in losses), torch.zeros((), device=s.device)) / (replicas * s.tp)
        if s.ranks > 1:
            dist.all_reduce(loss)
        report["loss"] = loss.item()
        report["seconds"].append(time.perf_counter() - began)
    report["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    (Path(s.out) / f"{rank}.json").write_text(json.dumps(report))
    if s.ranks > 1:
        dist.barrier()
        os._exit(0)  # gloo's threads now and then abort the interpreter as it shuts down


if __name__ == "__main__":
    defaults = {"tp": 1, "pp": 1, "shard": 1, "pp_split": None, "device": "cpu", "dtype": "float32", "compiled": False}
    main(SimpleNamespace(**defaults | {"zero": 1} | json.loads(sys.argv[1])))
