"""Linear layers split over the tensor-parallel group. They come in pairs, with no message between them:

    x, whole  ->  column-parallel  ->  [.., n/tp]  ->  row-parallel  ->  all-reduce  ->  y, whole

Sequence parallelism cuts that all-reduce into its two halves, reduce-scatter here and all-gather at the
next column-parallel layer. Between them, each rank holds only its share of the sequence.

A product's `split` and `length` send nothing. They tell the ops that it is one rank's part of a longer sum, and
`finish` rounds the total. In float32 none of the three does anything. Exact mode needs them to get the same bits on
any tp, and the 16-bit types to round only once.
"""

from collections.abc import Sequence
from dataclasses import replace

from mpar.arrays import Array
from mpar.layout.blocks import Box
from mpar.layout.params import ParamSpec, Part
from mpar.nn.batch import MicroBatch
from mpar.nn.context import Context
from mpar.nn.layer import Layer
from mpar.nn.parameter import Parameter

SEQ = -2  # the sequence axis


class Linear(Layer):
    """The weight is held as its checkpoint has it: [out, in], or [in, out] with `in_out` (GPT-2)."""

    weight: Parameter
    bias: Parameter | None

    def __init__(self, ctx: Context, in_features: int, out_features: int, in_out: bool) -> None:
        self.ctx, self.ops, self.tp = ctx, ctx.ops, ctx.tp
        self.in_features, self.out_features, self.in_out = in_features, out_features, in_out

    @property
    def matrix(self) -> Array:
        """[in, out]"""
        return self.weight.data if self.in_out else self.weight.data.T

    def add_weight_grad(self, x: Array, dy: Array, lengths: Sequence[int] | None = None) -> None:
        if self.weight.is_frozen:
            return
        if self.in_out:
            self.ops.add_weight_grad(self.weight.grad, x, dy, lengths)  # x^T dy
        else:
            self.ops.add_weight_grad(self.weight.grad, dy, x, lengths)  # dy^T x


class ColumnParallelLinear(Linear):
    """y = x W + b, with the columns of W split. [batch, seq/sp, in] -> [batch, seq, out/tp].

    `outputs` lists (module name, width) for projections fused into one product, each split by itself.
    A name that repeats is one checkpoint tensor that holds those projections side by side.

    `pad_rows` is for logits: on a GPU, y is then a view with aligned rows, however odd the vocabulary.
    `interleaved=(3, head_dim)` tells a rule such as Muon that the outputs are three projections', head by head.
    """

    def __init__(
        self,
        ctx: Context,
        in_features: int,
        outputs: Sequence[tuple[str, int]],
        *,
        bias: bool = True,
        in_out: bool = False,
        std: float = 0.02,
        expert: int | None = None,
        pad_rows: bool = False,
        interleaved: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(ctx, in_features, sum(width for _, width in outputs), in_out)
        self.outputs, self.pad_rows = outputs, pad_rows
        axis = 1 if in_out else 0
        weights, biases = [], []
        for index, (name, width) in enumerate(outputs):
            total = sum(n for other, n in outputs if other == name)
            start = sum(n for other, n in outputs[:index] if other == name)
            shape = (in_features, total) if in_out else (total, in_features)
            columns = range(start, start + width)
            weights.append(Part(f"{name}.weight", shape, Box.whole(shape).along(axis, columns)))
            biases.append(Part(f"{name}.bias", (total,), Box((start,), (width,))))
        spec = ParamSpec(tuple(weights), axis, std=std, expert=expert, in_out=in_out, interleaved=interleaved)
        self.weight = ctx.declare(spec)
        self.bias = ctx.declare(replace(spec, parts=tuple(biases), axis=0, std=0.0)) if bias else None

    def forward(self, x: Array, batch: MicroBatch, add_bias: bool = True) -> tuple[Array, Array]:
        whole = x
        if self.ctx.sequence_parallel:
            whole = self.tp.all_gather(x, axis=SEQ, length=batch.length, why="gather the sequence")
        matmul = self.ops.padded_matmul if self.pad_rows else self.ops.matmul
        y = matmul(whole, self.matrix)
        if self.bias and add_bias:
            self.ops.add_bias(y, self.bias.data)
        return y, x

    def backward(self, x: Array, dy: Array, batch: MicroBatch) -> Array:
        batch.defer(lambda: self._add_parameter_grads(x, dy, batch))  # at once, unless the schedule splits backward
        # Every rank's columns used all of x, so every rank has a part of x's gradient.
        partial = self.ops.matmul(dy, self.matrix.T, split=self.tp, length=self.out_features)
        if self.ctx.sequence_parallel:
            total = self.tp.reduce_scatter(partial, axis=SEQ, why="sum the input's gradient")
        else:
            total = self.tp.all_reduce(partial, why="sum the input's gradient")
        return self.ops.finish(total)

    def _add_parameter_grads(self, x: Array, dy: Array, batch: MicroBatch) -> None:
        if self.ctx.sequence_parallel and not self.weight.is_frozen:  # only this rank's share was kept, to save memory
            x = self.tp.all_gather(x, axis=SEQ, length=batch.length, why="gather the saved input again")
        self.add_weight_grad(x, dy)
        if self.bias:
            self.ops.add_token_sum(self.bias.grad, dy)


class RowParallelLinear(Linear):
    """y = x W + b, with the rows of W split. [batch, seq, in/tp] -> [batch, seq/sp, out].

    With `skip_bias_add`, forward leaves b out, for nn/fused_block.py to add.
    """

    def __init__(
        self,
        ctx: Context,
        name: str,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        in_out: bool = False,
        std: float = 0.02,
        expert: int | None = None,
        skip_bias_add: bool = False,
    ) -> None:
        super().__init__(ctx, in_features, out_features, in_out)
        self.name, self.skip_bias_add = name, skip_bias_add
        part = Part.whole(f"{name}.weight", (in_features, out_features) if in_out else (out_features, in_features))
        self.weight = ctx.declare(ParamSpec((part,), 0 if in_out else 1, std=std, expert=expert, in_out=in_out))
        self.bias = None
        if bias:
            partial = ("tp",) if ctx.sequence_parallel else ()  # a rank then adds it to only some of the tokens
            whole = Part.whole(f"{name}.bias", (out_features,))
            self.bias = ctx.declare(ParamSpec((whole,), partial=partial, expert=expert))

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Array]:
        partial = self.ops.matmul(x, self.matrix, split=self.tp, length=self.in_features)
        if self.ctx.sequence_parallel:
            total = self.tp.reduce_scatter(partial, axis=SEQ, why="sum the partial products")
        else:
            total = self.tp.all_reduce(partial, why="sum the partial products")
        y = self.ops.finish(total)
        if self.bias and not self.skip_bias_add:
            self.ops.add_bias(y, self.bias.data)  # after the sum, or it would be counted once for each rank
        return y, x

    def backward(self, x: Array, dy: Array, batch: MicroBatch) -> Array:
        if self.bias:
            self.ops.add_token_sum(self.bias.grad, dy)
        # Each term of a sum has the sum's gradient. So an all-reduce's backward sends nothing, and a
        # reduce-scatter's only has to collect the shares.
        if self.ctx.sequence_parallel:
            dy = self.tp.all_gather(dy, axis=SEQ, length=batch.length, why="gather the output's gradient")
        batch.defer(lambda: self.add_weight_grad(x, dy))
        return self.ops.matmul(dy, self.matrix.T)

    # For nn/fused_block.py alone.

    @property
    def skipped_bias(self) -> Array | None:
        return self.bias.data if self.bias and self.skip_bias_add else None
