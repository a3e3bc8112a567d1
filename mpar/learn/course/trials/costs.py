"""The cost questions. A trial runs the reference at some sizes, and adds what it has measured to those sizes.

A measurement has the name of the question that asks for it, and a size that of the question's argument.
"""

import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from mpar.learn.course.bench import Bench, normal
from mpar.learn.course.ledger import is_pickled, wire_bytes
from mpar.learn.course.trials import training


def ask(bench: Bench, trial: Any, draw: int) -> None:
    """The sizes change with every edit of the answers, so those cannot be learnt by heart."""
    if bench.course is bench.reference:  # the answers are compared with what is measured below
        return
    costs, grid = bench.course.costs, bench.grid
    random = np.random.default_rng([zlib.crc32(Path(costs.__file__).read_bytes()), draw])
    a, b, c, d = (24 * random.permutation([1, 2, 3, 4, 5])[:4]).tolist()  # every layout divides 24
    run = SimpleNamespace(hidden=a * grid.tp.size, ffn=b, vocab=c, blocks=2 + draw, tokens=96 * draw)
    run.length, run.own_tokens, run.head_dim, run.micro_batches = a * d, b, c, 2 if draw == 1 else d // 4
    run.flops, run.bandwidth, run.latency = d * 1e10, c * 1.07e9, b * 1e-7  # so that no ratio is a whole number
    run.tp, run.stage = grid.tp.size, grid.pp.rank
    run.pp = run.stages = grid.pp.size
    run.replicas = run.ranks = grid.dp.size
    trial(bench, run)

    for name in bench.exercise.functions.split():
        sizes = {size: getattr(run, size) for size in getattr(bench.reference.costs, name).__code__.co_varnames}
        answer, measured = getattr(costs, name)(*sizes.values()), getattr(run, name)
        if not np.isscalar(answer) or not np.isclose(answer, measured, atol=0):
            bench.find("numbers", f"{name} gives {answer}, and the reference's run gives {measured}, for {sizes}")


def _sent(bench: Bench, group: str = "") -> int:
    """The bytes of the arrays that this rank has sent."""
    return sum(wire_bytes(call) for call in bench.calls if not is_pickled(call) and group in call.group.name)


def collectives(bench: Bench, run: Any) -> None:
    bench.course.ring_all_reduce.all_reduce(bench.grid.dp, normal(bench.own, run.length))
    run.all_reduce_bytes = _sent(bench)
    run.all_reduce_seconds = len(bench.calls) * run.latency + _sent(bench) / run.bandwidth


def _train(bench: Bench, run: Any, is_sharded: bool = False) -> Any:
    """One step of a Llama of these sizes. Returns ZeRO-1's optimizer."""
    course, grid = bench.course, bench.grid
    vars(course.model).update(HIDDEN=run.hidden, FFN=run.ffn, VOCAB=run.vocab, BLOCKS=run.blocks)
    course.pipeline.HIDDEN = run.hidden
    stage, optimizer = training.build(bench, grid)
    run.parameters = grid.pp.allreduce(sum(np.prod(each.whole_shape).item() for each in stage.parameters))
    run.gains = (2 * run.blocks + 1) * run.hidden
    text = np.zeros((run.tokens // 16, 16), int)
    course.__main__.train_step(grid, stage, course.zero3.shard(grid, stage) if is_sharded else optimizer, text, text, 0)
    return optimizer


def step(bench: Bench, run: Any) -> None:
    optimizer = _train(bench, run)
    run.tp_bytes = _sent(bench)
    run.step_bytes = bench.world.allreduce(_sent(bench))
    run.least_replica_tokens = _sent(bench, "dp") / run.bandwidth / (6 * optimizer.data.size / run.flops)


def zero(bench: Bench, run: Any) -> None:
    run.micro_batches = run.blocks
    run.tokens = 48 * run.micro_batches * run.replicas
    zero1 = _train(bench, run, is_sharded=True)
    run.zero1_held_bytes = sum(x.nbytes for x in (zero1.data, zero1.grad, zero1.exp_avg, zero1.exp_avg_sq))
    run.zero3_bytes = _sent(bench)


def pipeline(bench: Bench, run: Any) -> None:
    clock = training.Clock(bench, run.micro_batches)
    bench.course.pipeline.one_forward_one_backward(bench.grid, clock, clock.batches)
    run.held_micro_batches = clock.order.index("B")
    run.bubble = 1 - 3 * run.micro_batches / max(bench.world.allgather(clock.now))


def checkpoint(bench: Bench, run: Any) -> None:
    run.blocks = 1
    arguments = (bench.grid, _train(bench, run), bench.folder)
    bench.calls.clear()
    bench.course.checkpoint.make_folder(bench.folder)
    bench.course.checkpoint.save(*arguments)
    run.saved_bytes = sum(x.nbytes for path in bench.folder.glob("tp*") for x in load_file(path).values())
    bench.course.reshard.load(*arguments)
    run.broadcast_bytes = bench.world.allreduce(_sent(bench, "dp"))


def attention(bench: Bench, run: Any) -> None:
    ring, lab, q = bench.grid.dp, bench.course.ring_attention, normal(bench.own, 1, 1, run.own_tokens, run.head_dim)
    results = lab.ring_forward(ring, q, q, q)
    # A hop's arithmetic grows with the square of the tokens, and its bytes only with the tokens.
    hop_seconds = _sent(bench) / (ring.size - 1) / run.bandwidth
    run.break_even_tokens = hop_seconds / (4 * q.size / run.flops)
    lab.ring_backward(ring, q, q, q, *results, q)
    run.ring_bytes = _sent(bench)
