"""Tensor parallelism. All of tp's messages are in this file.

Linear layers come in pairs, with no message between them:

    x, whole  ->  column-parallel  ->  [tokens, n/tp]  ->  row-parallel  ->  all-reduce  ->  y, whole

A weight is stored as [outputs, inputs], so y = x W^T, and "column" and "row" refer to W^T.

Several micro-batches are in the pipeline at once, and they come back in the order in which they went forward.
So each layer keeps what its backward needs in a queue, `saved`.
"""

import math
from collections import deque

import numpy as np
from mpi4py import MPI

from .comm import Array, Grid

IGNORE = -100  # the target of a position that does not count in the loss


def share(length: int, rank: int, ranks: int) -> slice:
    """A rank's part of `length` items. The last rank's may be short: of 257, two ranks take 129 and 128."""
    longest = math.ceil(length / ranks)
    start = rank * longest
    return slice(min(start, length), min(start + longest, length))


class Parameter:
    """This rank's part of a weight. The tp ranks cut it along `split_axis`, or else each has a copy of it all."""

    def __init__(self, grid: Grid, name: str, shape: tuple[int, ...], split_axis: int | None = None) -> None:
        self.name = f"{name}.weight"
        self.whole_shape = shape
        self.split_axis = split_axis
        self.box = self.box_of(grid.tp.rank, grid.tp.size)
        self.is_extra_copy = split_axis is None and grid.tp.rank > 0  # the gradient norm and a checkpoint skip it

        if len(shape) == 1:
            whole = np.ones(shape, np.float32)
        else:  # the name is the seed, so every layout starts from the same model
            random = np.random.default_rng(list(name.encode()))
            whole = random.normal(0, 0.02, shape).astype(np.float32)
        self.largest_size = whole[self.box_of(0, grid.tp.size)].size  # no tp rank holds more than the first
        self.data: Array = grid.xp.asarray(whole[self.box])
        self.grad: Array = grid.xp.zeros_like(self.data)

    def box_of(self, rank: int, ranks: int) -> tuple[slice, ...]:
        """Where a tp rank's part lies in the whole weight."""
        box = [slice(0, length) for length in self.whole_shape]
        if self.split_axis is not None:
            box[self.split_axis] = share(self.whole_shape[self.split_axis], rank, ranks)
        return tuple(box)


class ColumnParallelLinear:
    """Each rank computes some of the outputs. [tokens, inputs] -> [tokens, outputs/tp], for each name.

    Projections of one input, such as queries, keys and values, make one layer, so that they share its all-reduce.
    """

    def __init__(self, grid: Grid, names: list[str], inputs: int, outputs: int) -> None:
        self.xp = grid.xp
        self.tp = grid.tp
        self.parameters = [Parameter(grid, name, (outputs, inputs), split_axis=0) for name in names]
        self.saved: deque[Array] = deque()

    def forward(self, x: Array) -> list[Array]:
        self.saved.append(x)
        return [x @ weight.data.T for weight in self.parameters]

    def backward(self, dys: list[Array]) -> Array:
        x = self.saved.popleft()
        dx = self.xp.zeros_like(x)
        for weight, dy in zip(self.parameters, dys, strict=True):
            weight.grad += dy.T @ x
            dx += dy @ weight.data
        self.tp.Allreduce(MPI.IN_PLACE, dx)  # every rank used all of x, so each has a term of its gradient
        return dx


class RowParallelLinear:
    """Each rank has some of the inputs. [tokens, inputs/tp] -> [tokens, outputs]"""

    def __init__(self, grid: Grid, name: str, inputs: int, outputs: int) -> None:
        self.tp = grid.tp
        self.weight = Parameter(grid, name, (outputs, inputs), split_axis=1)
        self.parameters = [self.weight]
        self.saved: deque[Array] = deque()

    def forward(self, x: Array) -> Array:
        self.saved.append(x)
        y = x @ self.weight.data.T
        self.tp.Allreduce(MPI.IN_PLACE, y)  # each rank has summed over only its own inputs
        return y

    def backward(self, dy: Array) -> Array:
        """y is the sum of the ranks' results, so each result's gradient is dy. Nothing is sent."""
        x = self.saved.popleft()
        self.weight.grad += dy.T @ x
        return dy @ self.weight.data


def own_one_hot(grid: Grid, tokens: Array, vocab: int) -> Array:
    """[tokens] -> [tokens, vocab/tp]. A token that is not in this rank's share of the vocabulary gets zeros."""
    own = share(vocab, grid.tp.rank, grid.tp.size)
    own_tokens = grid.xp.arange(own.start, own.stop)
    return (tokens[:, None] == own_tokens).astype(np.float32)


class VocabParallelEmbedding:
    """Each rank has the table's rows for some of the vocabulary. [tokens] -> [tokens, hidden]"""

    def __init__(self, grid: Grid, name: str, vocab: int, hidden: int) -> None:
        self.grid = grid
        self.vocab = vocab
        self.table = Parameter(grid, name, (vocab, hidden), split_axis=0)
        self.parameters = [self.table]
        self.saved: deque[Array] = deque()

    def forward(self, tokens: Array) -> Array:
        one_hot = own_one_hot(self.grid, tokens, self.vocab)
        self.saved.append(one_hot)
        y = one_hot @ self.table.data
        self.grid.tp.Allreduce(MPI.IN_PLACE, y)  # one rank has found each token's row, and the others have zeros
        return y

    def backward(self, dy: Array) -> None:
        one_hot = self.saved.popleft()
        self.table.grad += one_hot.T @ dy


class VocabParallelCrossEntropy:
    """Logits [tokens, vocab/tp] -> a micro-batch's term of the loss.

    A token's loss is log(sum(exp(logits))) - its target's logit. The logits are never gathered: the ranks exchange
    three numbers for each token.
    """

    def __init__(self, grid: Grid, vocab: int) -> None:
        self.grid = grid
        self.vocab = vocab
        self.saved: deque[tuple[Array, Array, Array]] = deque()

    def forward(self, logits: Array, targets: Array, target_count: int) -> float:
        """`target_count` is that of the whole batch, so micro-batches and replicas only ever need to be summed."""
        xp, tp = self.grid.xp, self.grid.tp

        peak = logits.max(axis=-1, keepdims=True)  # [tokens, 1]
        tp.Allreduce(MPI.IN_PLACE, peak, op=MPI.MAX)
        logits = logits - peak  # which changes no probability, and keeps exp from overflowing

        exp = xp.exp(logits)
        total = exp.sum(axis=-1, keepdims=True)
        tp.Allreduce(MPI.IN_PLACE, total)

        one_hot = own_one_hot(self.grid, targets, self.vocab)
        target_logit = (logits * one_hot).sum(axis=-1, keepdims=True)
        tp.Allreduce(MPI.IN_PLACE, target_logit)  # one rank has it, and the others have zero

        has_target = targets[:, None] != IGNORE
        token_weight = has_target.astype(np.float32) / target_count
        self.saved.append((exp / total, one_hot, token_weight))
        token_loss = xp.log(total) - target_logit
        return float((token_loss * token_weight).sum())

    def backward(self) -> Array:
        """Each rank has the probabilities of its own logits, so nothing is sent."""
        probs, one_hot, token_weight = self.saved.popleft()
        return (probs - one_hot) * token_weight
