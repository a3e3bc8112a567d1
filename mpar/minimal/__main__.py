"""Train a small Llama with tensor, pipeline and data parallelism. The replicas number ranks / (tp x pp)."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from . import checkpoint, reshard
from .comm import Array, Grid, Refusal, together, world
from .layers import IGNORE
from .model import BLOCKS, HEADS, SEQ, VOCAB, MicroBatch, Stage
from .pipeline import one_forward_one_backward
from .zero import ZeroAdamW

BATCH = 24
MICRO_BATCH = 3
LEARNING_RATE = 0.01


def train_step(
    grid: Grid, stage: Stage, optimizer: ZeroAdamW, tokens: Array, targets: Array, learning_rate: float
) -> tuple[float, float]:
    """Every rank is given the whole batch, [samples, seq], on the host. All return the same loss and gradient norm."""
    # 1. Take this replica's samples, as micro-batches.
    target_count = int((targets != IGNORE).sum())
    samples = len(tokens) // grid.dp.size
    micro_size = MICRO_BATCH if samples % MICRO_BATCH == 0 else 1  # the pipeline needs micro-batches of one size
    batches = []
    for start in range(grid.dp.rank * samples, (grid.dp.rank + 1) * samples, micro_size):
        micro_tokens = grid.xp.asarray(tokens[start : start + micro_size].ravel())
        micro_targets = grid.xp.asarray(targets[start : start + micro_size].ravel())
        batches.append(MicroBatch(micro_tokens, micro_targets, target_count))

    # 2. Forward and backward through the pipeline. The layers add to their parameters' gradients.
    own_loss = one_forward_one_backward(grid, stage, batches)

    # 3. Sum the gradients and the loss over the replicas.
    optimizer.reduce()
    loss = world.allreduce(own_loss if grid.tp.rank == 0 else 0.0)  # a stage's tp ranks all have the same term

    # 4. Clip by the whole model's gradient norm, and update.
    norm = optimizer.grad_norm()
    optimizer.update(learning_rate, norm)
    return loss, norm


def made_up_batch(step: int) -> tuple[Array, Array]:
    """Tokens and targets, [samples, seq]. The step is the seed, so every rank, and every resume, gets the same.

    Each token is 1 or 2 more than the one before, so the best possible loss is ln 2 = 0.69.
    """
    random = np.random.default_rng(step)
    starts = random.integers(VOCAB, size=(BATCH, 1))
    strides = random.integers(1, 3, size=(BATCH, SEQ + 1))
    text = (starts + strides.cumsum(axis=1)) % VOCAB

    # As in fine-tuning, a sample starts with a prompt, which has no targets. So micro-batches have unequal weight.
    prompt_lengths = random.integers(4, size=(BATCH, 1))
    targets = np.where(np.arange(SEQ) < prompt_lengths, IGNORE, text[:, 1:])
    return text[:, :-1], targets


def train(flags: argparse.Namespace) -> None:
    with together():
        check_layout(flags.tp, flags.pp)
    grid = Grid(flags.tp, flags.pp, flags.device)
    stage = Stage(grid)
    optimizer = ZeroAdamW(grid, stage.parameters)

    if flags.resume:
        reshard.load(grid, optimizer, flags.resume)
        say(f"resumed from {flags.resume} with {optimizer.updates} of {flags.steps} steps done")
    with together():
        if flags.steps < optimizer.updates:
            raise Refusal(f"--steps is the last step, so it must be at least {optimizer.updates}, not {flags.steps}")
    if flags.save:
        checkpoint.make_folder(flags.save)

    for step in range(optimizer.updates + 1, flags.steps + 1):
        tokens, targets = made_up_batch(step)
        loss, norm = train_step(grid, stage, optimizer, tokens, targets, LEARNING_RATE)
        say(f"step {step}   loss {loss:.6f}   gradient norm {norm:.6f}")

    if flags.save:
        checkpoint.save(grid, optimizer, flags.save)
        say(f"saved step {optimizer.updates} in {flags.save}")


def say(text: str) -> None:
    if world.rank == 0:
        print(text, flush=True)


def check_layout(tp: int, pp: int) -> None:
    if tp not in divisors(HEADS):
        raise Refusal(f"{HEADS} attention heads do not split over --tp {tp}; use one of {divisors(HEADS)}")
    if not 1 <= pp <= BLOCKS:
        raise Refusal(f"{BLOCKS} blocks do not split over --pp {pp}; use 1 to {BLOCKS}")
    rank_counts = [tp * pp * replicas for replicas in divisors(BATCH)]
    if world.size not in rank_counts:
        raise Refusal(
            f"a replica of --tp {tp} --pp {pp} has {tp * pp} rank(s), and the replicas must divide {BATCH} samples. "
            f"Change those flags, or start this with `mpirun -n N`, where N is one of {rank_counts}, not {world.size}"
        )


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def read_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("mpar minimal", description=__doc__)
    parser.add_argument("--tp", type=int, default=2, help="the ranks that split each matrix (default: 2)")
    parser.add_argument("--pp", type=int, default=2, help="the pipeline's stages (default: 2)")
    parser.add_argument("--steps", type=int, default=30, help="the last step, also on a resume (default: 30)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes a GPU for each rank")
    parser.add_argument("--save", type=Path, metavar="DIR", help="a new folder, for a checkpoint after the last step")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="a checkpoint from any layout")
    if world.rank == 0:
        return parser.parse_args(argv)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # only rank 0 prints the help, or a mistake
        return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        train(read_flags(argv))
    except KeyboardInterrupt:
        world.Abort(130)
    except Exception:  # the other ranks would wait for this one for ever
        traceback.print_exc()
        world.Abort(1)
    return 0


if __name__ == "__main__":
    sys.exit(main())
