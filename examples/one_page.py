"""Train a small Llama with three kinds of parallelism at once, in nothing but NumPy and mpi4py.

    mpirun -n 8 python examples/one_page.py

                  stage 0                  stage 1
                  embedding, blocks 0-1    blocks 2-3, head
    replica 0     ranks 0 and 1      <->   ranks 2 and 3        takes the first half of each batch
    replica 1     ranks 4 and 5      <->   ranks 6 and 7        takes the second half

Tensor parallelism (tp) splits each block's matrices between the two ranks of a stage: see `Residual`.
Pipeline parallelism (pp) gives each stage some of the blocks: see `Stage`.
Data parallelism (dp) gives each replica some of the samples, and ZeRO-1 a share of the update: see `ZeroAdamW`.

`train_step`, near the end, is the whole step. Every message is a call on `tp`, `pp`, `dp` or `world`.
In backward, `dx` means the gradient of the loss with respect to `x`.
"""

import math
import sys
from collections import deque
from typing import Any, Protocol, TypeAlias

import numpy as np
from mpi4py import MPI

Array: TypeAlias = Any  # a NumPy array, of float32 unless it holds tokens

TP, PP = 2, 2  # the remaining ranks make replicas
VOCAB, HIDDEN, HEAD_DIM, FFN, BLOCKS = 32, 32, 8, 64, 4
BATCH, MICRO_BATCH, SEQ = 16, 2, 16
STEPS, LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM = 30, 0.01, 0.1, 1.0
BETA1, BETA2 = 0.9, 0.999
IGNORE = -100  # the target of a position that does not count in the loss

# The ranks form a grid. Along each axis, a rank talks to those that share its other two coordinates.
world = MPI.COMM_WORLD
rank_counts = [TP * PP * replicas for replicas in range(1, BATCH + 1) if BATCH % (replicas * MICRO_BATCH) == 0]
if world.size not in rank_counts:
    if world.rank == 0:
        print(f"start this with `mpirun -n N`, where N is one of {rank_counts}, not {world.size}", file=sys.stderr)
    sys.exit(2)
grid = world.Create_cart([world.size // (PP * TP), PP, TP])
dp = grid.Sub([True, False, False])
pp = grid.Sub([False, True, False])
tp = grid.Sub([False, False, True])


class Parameter:
    """This rank's part of a weight. The tp ranks cut it along the axis `split`, or else each has all of it."""

    def __init__(self, name: str, shape: tuple[int, ...], split: int | None = None) -> None:
        self.name, self.split = name, split
        if len(shape) == 1:
            self.data: Array = np.ones(shape, np.float32)
        else:  # the name is the seed, so every layout starts from the same model
            self.data = np.random.default_rng(list(name.encode())).normal(0, 0.02, shape).astype(np.float32)
        if split is not None:
            self.data = np.split(self.data, tp.size, axis=split)[tp.rank]
        self.grad: Array = np.zeros_like(self.data)
        parameters.append(self)


parameters: list[Parameter] = []  # all that this rank has made


class Layer(Protocol):
    """Micro-batches come back in the order in which they went forward, so a layer saves what it needs in a queue."""

    def forward(self, x: Array) -> Array: ...

    def backward(self, dy: Array) -> Array: ...


class Embedding:
    """[batch, seq] -> [batch, seq, hidden]"""

    def __init__(self, name: str) -> None:
        self.table = Parameter(name, (VOCAB, HIDDEN))
        self.saved: deque[Array] = deque()

    def forward(self, x: Array) -> Array:
        self.saved.append(x)
        return self.table.data[x]

    def backward(self, dy: Array) -> None:
        np.add.at(self.table.grad, self.saved.popleft(), dy)


class Linear:
    """[batch, seq, inputs] -> [batch, seq, outputs]. tp may split the outputs (0) or the inputs (1)."""

    def __init__(self, name: str, inputs: int, outputs: int, split: int | None = None) -> None:
        self.weight = Parameter(name, (outputs, inputs), split)
        self.saved: deque[Array] = deque()

    def forward(self, x: Array) -> Array:
        self.saved.append(x)
        return x @ self.weight.data.T

    def backward(self, dy: Array) -> Array:
        x = self.saved.popleft()
        self.weight.grad += np.tensordot(dy, x, axes=([0, 1], [0, 1]))  # summed over batch and seq
        return dy @ self.weight.data


class RMSNorm:
    """[batch, seq, hidden] -> the same"""

    def __init__(self, name: str) -> None:
        self.gain = Parameter(name, (HIDDEN,))
        self.saved: deque[tuple[Array, Array]] = deque()

    def forward(self, x: Array) -> Array:
        rms = np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)
        unit = x / rms
        self.saved.append((unit, rms))
        return unit * self.gain.data

    def backward(self, dy: Array) -> Array:
        unit, rms = self.saved.popleft()
        self.gain.grad += (dy * unit).sum(axis=(0, 1))
        dunit = dy * self.gain.data
        return (dunit - unit * (dunit * unit).mean(axis=-1, keepdims=True)) / rms


def softmax(x: Array) -> Array:
    exp = np.exp(x - x.max(axis=-1, keepdims=True))
    return exp / exp.sum(axis=-1, keepdims=True)


def split_heads(x: Array) -> Array:
    """[batch, seq, hidden/tp] -> [batch, heads/tp, seq, head_dim]"""
    return x.reshape(len(x), SEQ, -1, HEAD_DIM).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), SEQ, -1)


def rotate(x: Array, direction: int = 1) -> Array:
    """Rotary positions: turn pairs of a head's features by angles that grow with position. Backward turns them back."""
    frequencies = 10000 ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = direction * np.outer(np.arange(SEQ), frequencies).astype(np.float32)  # [seq, head_dim/2]
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention:
    """Each tp rank has some of the heads. [batch, seq, hidden] -> its term of a sum of that shape"""

    def __init__(self, name: str) -> None:
        self.query = Linear(f"{name}.q_proj", HIDDEN, HIDDEN, split=0)
        self.key = Linear(f"{name}.k_proj", HIDDEN, HIDDEN, split=0)
        self.value = Linear(f"{name}.v_proj", HIDDEN, HIDDEN, split=0)
        self.out = Linear(f"{name}.o_proj", HIDDEN, HIDDEN, split=1)
        self.saved: deque[tuple[Array, ...]] = deque()

    def forward(self, x: Array) -> Array:
        q = rotate(split_heads(self.query.forward(x)))
        k = rotate(split_heads(self.key.forward(x)))
        v = split_heads(self.value.forward(x))
        scores = q @ k.mT / math.sqrt(HEAD_DIM)  # [batch, heads/tp, seq, seq]
        is_visible = np.tri(SEQ, dtype=bool)  # no token sees a later one
        probs = softmax(np.where(is_visible, scores, -np.inf))
        self.saved.append((q, k, v, probs))
        return self.out.forward(join_heads(probs @ v))

    def backward(self, dy: Array) -> Array:
        q, k, v, probs = self.saved.popleft()
        dheads = split_heads(self.out.backward(dy))
        dprobs = dheads @ v.mT
        dscores = probs * (dprobs - (dprobs * probs).sum(axis=-1, keepdims=True))
        dq = dscores @ k / math.sqrt(HEAD_DIM)
        dk = dscores.mT @ q / math.sqrt(HEAD_DIM)
        dv = probs.mT @ dheads
        dx = self.query.backward(join_heads(rotate(dq, -1)))
        dx += self.key.backward(join_heads(rotate(dk, -1)))
        dx += self.value.backward(join_heads(dv))
        return dx


class MLP:
    """SwiGLU. Each tp rank has some of the inner features. [batch, seq, hidden] -> its term of a sum of that shape"""

    def __init__(self, name: str) -> None:
        self.gate = Linear(f"{name}.gate_proj", HIDDEN, FFN, split=0)
        self.up = Linear(f"{name}.up_proj", HIDDEN, FFN, split=0)
        self.down = Linear(f"{name}.down_proj", FFN, HIDDEN, split=1)
        self.saved: deque[tuple[Array, ...]] = deque()

    def forward(self, x: Array) -> Array:
        gate = self.gate.forward(x)  # [batch, seq, ffn/tp]
        up = self.up.forward(x)
        sigmoid = 1 / (1 + np.exp(-gate))
        self.saved.append((gate, up, sigmoid))
        return self.down.forward(gate * sigmoid * up)

    def backward(self, dy: Array) -> Array:
        gate, up, sigmoid = self.saved.popleft()
        dinner = self.down.backward(dy)
        dgate = dinner * up * sigmoid * (1 + gate * (1 - sigmoid))
        dup = dinner * gate * sigmoid
        return self.gate.backward(dgate) + self.up.backward(dup)


class Residual:
    """x + branch(norm(x)). All of tensor parallelism's messages are here: one in forward and one in backward."""

    def __init__(self, norm: RMSNorm, branch: Layer) -> None:
        self.norm, self.branch = norm, branch

    def forward(self, x: Array) -> Array:
        y = self.branch.forward(self.norm.forward(x))
        tp.Allreduce(MPI.IN_PLACE, y)  # each rank has computed one term of the branch's output
        return x + y

    def backward(self, dy: Array) -> Array:
        dnormed = self.branch.backward(dy)
        tp.Allreduce(MPI.IN_PLACE, dnormed)  # every rank used all of the branch's input, so their gradients add up
        return dy + self.norm.backward(dnormed)


def cross_entropy(logits: Array, targets: Array, target_count: int) -> tuple[float, Array]:
    """A micro-batch's term of the loss, and its gradient.

    The divisor counts the targets of the whole batch, so micro-batches and replicas only ever need to be summed.
    """
    probs = softmax(logits)  # [batch, seq, vocab]
    one_hot = targets[..., None] == np.arange(VOCAB)
    loss = -np.log(probs[one_hot]).sum() / target_count
    dlogits = (probs - one_hot) / target_count
    dlogits[targets == IGNORE] = 0
    return float(loss), dlogits


class Stage:
    """This rank's run of layers, and the 1F1B schedule. With two stages and four micro-batches, the order is:

    stage 0     F0 F1       B0 F2 B1 F3 B2    B3
    stage 1        F0 B0 F1 B1 F2 B2 F3 B3
    """

    def __init__(self) -> None:
        self.is_first = pp.rank == 0
        self.is_last = pp.rank == pp.size - 1
        self.layers: list[Layer] = []
        if self.is_first:
            self.layers.append(Embedding("model.embed_tokens"))
        for block in np.array_split(np.arange(BLOCKS), pp.size)[pp.rank]:
            name = f"model.layers.{block}"
            self.layers.append(Residual(RMSNorm(f"{name}.input_layernorm"), Attention(f"{name}.self_attn")))
            self.layers.append(Residual(RMSNorm(f"{name}.post_attention_layernorm"), MLP(f"{name}.mlp")))
        if self.is_last:
            self.layers.append(RMSNorm("model.norm"))
            self.layers.append(Linear("lm_head", HIDDEN, VOCAB))
        self.sends: list[MPI.Request] = []  # a send must not block, as two neighbours may send at the same moment

    def forward(self, tokens: Array) -> Array:
        if self.is_first:
            x = tokens
        else:
            x = np.empty((MICRO_BATCH, SEQ, HIDDEN), np.float32)
            pp.Recv(x, source=pp.rank - 1)
        for layer in self.layers:
            x = layer.forward(x)
        if not self.is_last:
            self.sends.append(pp.Isend(x, dest=pp.rank + 1))
        return x

    def backward(self, dlogits: Array) -> None:
        if self.is_last:
            dy = dlogits
        else:
            dy = np.empty((MICRO_BATCH, SEQ, HIDDEN), np.float32)
            pp.Recv(dy, source=pp.rank + 1)
        for layer in reversed(self.layers):
            dy = layer.backward(dy)
        if not self.is_first:
            self.sends.append(pp.Isend(dy, dest=pp.rank - 1))

    def run(self, tokens: Array, targets: Array, target_count: int) -> float:
        """Both arrays are [micro-batches, batch, seq]. Returns this replica's term of the loss on the last stage."""
        loss, dlogits = 0.0, None
        warm_up = min(pp.size - 1 - pp.rank, len(tokens))
        for micro in range(warm_up):  # fill the pipeline: one forward for each later stage
            self.forward(tokens[micro])
        for micro in range(warm_up, len(tokens)):  # one forward, one backward: the saved activations stop growing
            output = self.forward(tokens[micro])
            if self.is_last:
                term, dlogits = cross_entropy(output, targets[micro], target_count)
                loss += term
            self.backward(dlogits)
        for _ in range(warm_up):  # drain the pipeline
            self.backward(dlogits)
        MPI.Request.Waitall(self.sends)
        self.sends.clear()
        return loss


class ZeroAdamW:
    """ZeRO-1. Parameters lie end to end in a flat buffer, and each replica owns an equal stretch of it.

    data, grad      [ a a a a b b | b c c c c . ]     on every replica
    Adam's moments  [ replica 0's | replica 1's ]     on their owner alone
    """

    def __init__(self) -> None:
        stretch = math.ceil(sum(parameter.data.size for parameter in parameters) / dp.size)
        self.owned = slice(dp.rank * stretch, (dp.rank + 1) * stretch)
        self.data = np.zeros(dp.size * stretch, np.float32)
        self.grad = np.zeros_like(self.data)
        self.decays = np.zeros(self.data.shape, bool)
        self.counts_in_norm = np.zeros(self.data.shape, bool)
        start = 0
        for parameter in parameters:
            place = slice(start, start + parameter.data.size)
            self.data[place] = parameter.data.ravel()
            parameter.data = self.data[place].reshape(parameter.data.shape)  # views, from here on
            parameter.grad = self.grad[place].reshape(parameter.data.shape)
            self.decays[place] = parameter.data.ndim == 2
            self.counts_in_norm[place] = parameter.split is not None or tp.rank == 0  # a copied weight counts once
            start = place.stop
        self.own_grad = np.zeros(stretch, np.float32)
        self.exp_avg = np.zeros(stretch, np.float32)
        self.exp_avg_sq = np.zeros(stretch, np.float32)
        self.updates = 0

    def reduce(self) -> None:
        dp.Reduce_scatter_block(self.grad, self.own_grad)  # sum over the replicas, each stretch onto its owner
        self.grad.fill(0)

    def grad_norm(self) -> float:
        counted = self.own_grad[self.counts_in_norm[self.owned]]
        squares = world.allreduce(float(counted @ counted))  # the gradient is spread over all three axes
        return math.sqrt(squares)

    def update(self, learning_rate: float, norm: float) -> None:
        self.updates += 1
        grad = self.own_grad * min(1.0, MAX_GRAD_NORM / (norm + 1e-6))
        self.exp_avg += (1 - BETA1) * (grad - self.exp_avg)
        self.exp_avg_sq += (1 - BETA2) * (grad * grad - self.exp_avg_sq)
        mean = self.exp_avg / (1 - BETA1**self.updates)
        mean_square = self.exp_avg_sq / (1 - BETA2**self.updates)
        own_data = self.data[self.owned]  # a view
        own_data[self.decays[self.owned]] *= 1 - learning_rate * WEIGHT_DECAY
        own_data -= learning_rate * mean / (np.sqrt(mean_square) + 1e-8)
        dp.Allgather(MPI.IN_PLACE, self.data)  # every replica gets the stretches that the others have updated


def train_step(
    stage: Stage, optimizer: ZeroAdamW, tokens: Array, targets: Array, learning_rate: float
) -> tuple[float, float]:
    """Every rank is given the whole batch, [batch, seq], and returns the same loss and gradient norm."""
    # 1. Take this replica's samples, as micro-batches.
    target_count = int((targets != IGNORE).sum())
    tokens = tokens.reshape(dp.size, -1, MICRO_BATCH, SEQ)[dp.rank]
    targets = targets.reshape(dp.size, -1, MICRO_BATCH, SEQ)[dp.rank]

    # 2. Forward and backward through the pipeline. The layers add to their parameters' gradients.
    loss = stage.run(tokens, targets, target_count)

    # 3. Sum the gradients and the loss over the replicas.
    optimizer.reduce()
    loss = dp.allreduce(loss)
    loss = pp.bcast(loss, root=pp.size - 1)  # only the last stage has seen it

    # 4. Clip by the whole model's gradient norm, and update.
    norm = optimizer.grad_norm()
    optimizer.update(learning_rate, norm)
    return loss, norm


def main() -> None:
    stage = Stage()
    optimizer = ZeroAdamW()
    random = np.random.default_rng(0)  # the same on every rank
    for step in range(1, STEPS + 1):
        # Made-up text: each token is 1 or 2 more than the one before, so the best possible loss is ln 2 = 0.69.
        starts = random.integers(VOCAB, size=(BATCH, 1))
        strides = random.integers(1, 3, size=(BATCH, SEQ + 1))
        text = (starts + strides.cumsum(axis=1)) % VOCAB
        loss, norm = train_step(stage, optimizer, text[:, :-1], text[:, 1:], LEARNING_RATE)
        if world.rank == 0:
            print(f"step {step:2}   loss {loss:.4f}   gradient norm {norm:.4f}", flush=True)


if __name__ == "__main__":
    main()
