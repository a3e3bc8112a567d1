"""A small Llama, and one pipeline stage's part of it. Its weights have the names that transformers gives them."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from .comm import Array, Grid
from .layers import (
    ColumnParallelLinear,
    Parameter,
    RowParallelLinear,
    VocabParallelCrossEntropy,
    VocabParallelEmbedding,
)

VOCAB = 257  # a prime, so the tp ranks' shares of it are uneven
HIDDEN = 32
HEADS = 4
HEAD_DIM = HIDDEN // HEADS
FFN = 64  # the MLP's inner width
BLOCKS = 4
SEQ = 16
NORM_EPSILON = 1e-6
ROPE_THETA = 10000.0

# The same, as transformers' config.json has it. A checkpoint keeps this.
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "intermediate_size": FFN,
    "num_hidden_layers": BLOCKS,
    "rms_norm_eps": NORM_EPSILON,
    "rope_theta": ROPE_THETA,
}


class MicroBatch(NamedTuple):
    """Some samples, laid end to end. Only attention needs to know where each begins."""

    tokens: Array  # [tokens]
    targets: Array  # [tokens]
    target_count: int  # of the whole batch


class RMSNorm:
    """[tokens, hidden] -> the same. Every tp rank does the same work, so all get the same gradient for the gain."""

    def __init__(self, grid: Grid, name: str) -> None:
        self.xp = grid.xp
        self.gain = Parameter(grid, name, (HIDDEN,))
        self.parameters = [self.gain]
        self.saved: deque[tuple[Array, Array]] = deque()

    def forward(self, x: Array) -> Array:
        mean_square = (x * x).mean(axis=-1, keepdims=True)
        rms = self.xp.sqrt(mean_square + NORM_EPSILON)
        unit = x / rms
        self.saved.append((unit, rms))
        return unit * self.gain.data

    def backward(self, dy: Array) -> Array:
        unit, rms = self.saved.popleft()
        self.gain.grad += (dy * unit).sum(axis=0)
        dunit = dy * self.gain.data
        along_x = unit * (dunit * unit).mean(axis=-1, keepdims=True)
        return (dunit - along_x) / rms  # scaling x does not change y, so dx has no component along x


class Rotary:
    """Turns pairs of a head's features by angles that grow with position. [samples, heads/tp, seq, head_dim]"""

    def __init__(self, grid: Grid) -> None:
        self.xp = grid.xp
        frequencies = ROPE_THETA ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = np.outer(np.arange(SEQ), frequencies)  # [seq, head_dim/2]
        self.cos = grid.xp.asarray(np.cos(angles), np.float32)
        self.sin = grid.xp.asarray(np.sin(angles), np.float32)

    def forward(self, x: Array) -> Array:
        return self.turn(x, self.cos, self.sin)

    def backward(self, dy: Array) -> Array:
        return self.turn(dy, self.cos, -self.sin)  # back by the same angles

    def turn(self, x: Array, cos: Array, sin: Array) -> Array:
        first, second = self.xp.split(x, 2, axis=-1)
        return self.xp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def split_heads(x: Array) -> Array:
    """[tokens, hidden/tp] -> [samples, heads/tp, seq, head_dim]"""
    samples = len(x) // SEQ
    return x.reshape(samples, SEQ, -1, HEAD_DIM).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    """[samples, heads/tp, seq, head_dim] -> [tokens, hidden/tp]"""
    samples = len(x)
    return x.swapaxes(1, 2).reshape(samples * SEQ, -1)


class Attention:
    """[tokens, hidden] -> the same. Each tp rank has whole heads, so only the two linear layers send anything."""

    def __init__(self, grid: Grid, name: str) -> None:
        self.xp = grid.xp
        self.qkv = ColumnParallelLinear(grid, [f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj"], HIDDEN, HIDDEN)
        self.out = RowParallelLinear(grid, f"{name}.o_proj", HIDDEN, HIDDEN)
        self.parameters = self.qkv.parameters + self.out.parameters
        self.rotary = Rotary(grid)
        is_visible = np.tri(SEQ, dtype=bool)  # no token sees a later one
        self.mask = grid.xp.asarray(np.where(is_visible, 0, -np.inf), np.float32)
        self.saved: deque[tuple[Array, Array, Array, Array]] = deque()

    def forward(self, x: Array) -> Array:
        q, k, v = self.qkv.forward(x)
        q = self.rotary.forward(split_heads(q))
        k = self.rotary.forward(split_heads(k))
        v = split_heads(v)
        scores = q @ k.mT / math.sqrt(HEAD_DIM) + self.mask  # [samples, heads/tp, seq, seq]; mT swaps the last two axes
        exp = self.xp.exp(scores - scores.max(axis=-1, keepdims=True))
        probs = exp / exp.sum(axis=-1, keepdims=True)
        self.saved.append((q, k, v, probs))
        return self.out.forward(join_heads(probs @ v))

    def backward(self, dy: Array) -> Array:
        q, k, v, probs = self.saved.popleft()
        dheads = split_heads(self.out.backward(dy))
        dv = probs.mT @ dheads
        dprobs = dheads @ v.mT
        dscores = probs * (dprobs - (dprobs * probs).sum(axis=-1, keepdims=True))  # the softmax's backward
        dq = self.rotary.backward(dscores @ k / math.sqrt(HEAD_DIM))
        dk = self.rotary.backward(dscores.mT @ q / math.sqrt(HEAD_DIM))
        return self.qkv.backward([join_heads(dq), join_heads(dk), join_heads(dv)])


class MLP:
    """SwiGLU: down(silu(gate) * up). [tokens, hidden] -> the same. Each tp rank has some of the inner features."""

    def __init__(self, grid: Grid, name: str) -> None:
        self.xp = grid.xp
        self.gate_and_up = ColumnParallelLinear(grid, [f"{name}.gate_proj", f"{name}.up_proj"], HIDDEN, FFN)
        self.down = RowParallelLinear(grid, f"{name}.down_proj", FFN, HIDDEN)
        self.parameters = self.gate_and_up.parameters + self.down.parameters
        self.saved: deque[tuple[Array, Array, Array]] = deque()

    def forward(self, x: Array) -> Array:
        gate, up = self.gate_and_up.forward(x)  # [tokens, ffn/tp]
        sigmoid = 1 / (1 + self.xp.exp(-gate))
        silu = gate * sigmoid
        self.saved.append((up, sigmoid, silu))
        return self.down.forward(silu * up)

    def backward(self, dy: Array) -> Array:
        up, sigmoid, silu = self.saved.popleft()
        dinner = self.down.backward(dy)
        silu_slope = sigmoid + silu * (1 - sigmoid)
        dgate = dinner * up * silu_slope
        dup = dinner * silu
        return self.gate_and_up.backward([dgate, dup])


class Residual:
    """x + branch(norm(x)). A block is two of these: one for attention, and one for the MLP."""

    def __init__(self, norm: RMSNorm, branch: Attention | MLP) -> None:
        self.norm = norm
        self.branch = branch
        self.parameters = norm.parameters + branch.parameters

    def forward(self, x: Array) -> Array:
        return x + self.branch.forward(self.norm.forward(x))

    def backward(self, dy: Array) -> Array:
        return dy + self.norm.backward(self.branch.backward(dy))


class Head:
    """[tokens, hidden] -> a micro-batch's term of the loss."""

    def __init__(self, grid: Grid) -> None:
        self.norm = RMSNorm(grid, "model.norm")
        self.linear = ColumnParallelLinear(grid, ["lm_head"], HIDDEN, VOCAB)
        self.cross_entropy = VocabParallelCrossEntropy(grid, VOCAB)
        self.parameters = self.norm.parameters + self.linear.parameters

    def forward(self, x: Array, batch: MicroBatch) -> float:
        [logits] = self.linear.forward(self.norm.forward(x))  # [tokens, vocab/tp]
        return self.cross_entropy.forward(logits, batch.targets, batch.target_count)

    def backward(self) -> Array:
        dlogits = self.cross_entropy.backward()
        return self.norm.backward(self.linear.backward([dlogits]))


class Stage:
    """Some blocks in a row. The first stage has the embedding before them, and the last has the head after them."""

    def __init__(self, grid: Grid) -> None:
        self.is_first = grid.pp.rank == 0
        self.is_last = grid.pp.rank == grid.pp.size - 1
        self.parameters: list[Parameter] = []

        if self.is_first:
            self.embedding = VocabParallelEmbedding(grid, "model.embed_tokens", VOCAB, HIDDEN)
            self.parameters += self.embedding.parameters

        self.layers: list[Residual] = []
        blocks_by_stage = np.array_split(np.arange(BLOCKS), grid.pp.size)
        for block in blocks_by_stage[grid.pp.rank]:
            name = f"model.layers.{block}"
            attention = Residual(RMSNorm(grid, f"{name}.input_layernorm"), Attention(grid, f"{name}.self_attn"))
            mlp = Residual(RMSNorm(grid, f"{name}.post_attention_layernorm"), MLP(grid, f"{name}.mlp"))
            self.layers += [attention, mlp]
            self.parameters += attention.parameters + mlp.parameters

        if self.is_last:
            self.head = Head(grid)
            self.parameters += self.head.parameters

    def forward(self, x: Array, batch: MicroBatch) -> Array:
        """x is from the stage before, and None on the first. The last stage returns the loss."""
        if self.is_first:
            x = self.embedding.forward(batch.tokens)
        for layer in self.layers:
            x = layer.forward(x)
        if self.is_last:
            return self.head.forward(x, batch)
        return x

    def backward(self, dy: Array) -> Array:
        """dy is from the stage after, and None on the last. The first stage returns None."""
        if self.is_last:
            dy = self.head.backward()
        for layer in reversed(self.layers):
            dy = layer.backward(dy)
        if self.is_first:
            self.embedding.backward(dy)
            return None
        return dy
