"""Each layer's backward against central differences of its forward, for the input and every parameter."""

import numpy as np
import pytest

from mpar import nn
from mpar.ops import Ops

HIDDEN, VOCAB = 6, 7


def attention(ctx, kv_heads, rotary):
    qkv = nn.ColumnParallelLinear(ctx, HIDDEN, [("q", 16), ("k", 4 * kv_heads), ("v", 4 * kv_heads)])
    turn = nn.Rotary(ctx.ops, 4, 50.0) if rotary else None
    return nn.Attention(
        ctx, "a", qkv, nn.RowParallelLinear(ctx, "o", 16, HIDDEN), heads=4, kv_heads=kv_heads, rotary=turn
    )


def mlp(ctx, gated):
    up = nn.ColumnParallelLinear(ctx, HIDDEN, [("gate", 5), ("up", 5)] if gated else [("up", 5)])
    return nn.MLP(ctx, up, nn.RowParallelLinear(ctx, "down", 5, HIDDEN), gated=gated)


LAYERS = {
    "column": lambda ctx: nn.ColumnParallelLinear(ctx, HIDDEN, [("a", 3), ("b", 2)]),
    "column-in-out": lambda ctx: nn.ColumnParallelLinear(ctx, HIDDEN, [("a", 3)] * 2, in_out=True),
    "row": lambda ctx: nn.RowParallelLinear(ctx, "a", HIDDEN, 4),
    "embedding": lambda ctx: nn.VocabParallelEmbedding(ctx, "e", VOCAB, HIDDEN),
    "positions": lambda ctx: nn.PositionEmbedding(ctx, "p", 9, HIDDEN),
    "layer-norm": lambda ctx: nn.LayerNorm(ctx, "n", HIDDEN),
    "rms-norm": lambda ctx: nn.RMSNorm(ctx, "n", HIDDEN),
    "dropout": lambda ctx: nn.Dropout(ctx, "d"),
    "attention": lambda ctx: attention(ctx, 4, rotary=False),
    "grouped-rotary-attention": lambda ctx: attention(ctx, 2, rotary=True),
    "gelu-mlp": lambda ctx: mlp(ctx, gated=False),
    "swiglu-mlp": lambda ctx: mlp(ctx, gated=True),
    "experts": lambda ctx: nn.MixtureOfExperts(ctx, "m", HIDDEN, 3, experts=3, top_k=2, balance=0.7),
    "recomputed-residual": lambda ctx: nn.Recomputed(nn.Residual(mlp(ctx, gated=False), nn.Dropout(ctx, "d"))),
    "cross-entropy": lambda ctx: nn.Sequential(
        nn.ColumnParallelLinear(ctx, HIDDEN, [("head", VOCAB)]), nn.VocabParallelCrossEntropy(ctx, VOCAB)
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_backward_matches_finite_differences(name):
    rng, ops = np.random.default_rng(0), Ops("float64")
    ops.query_tile = 2  # three tiles, the last one short
    layer = LAYERS[name](nn.Context(ops, dropout=0.25))
    for parameter in layer.parameters():
        parameter.data, parameter.grad = rng.normal(0, 0.6, parameter.shape), np.zeros(parameter.shape)
    inputs, targets = rng.integers(0, VOCAB, (2, 2, 5))
    targets[0, 1] = nn.IGNORE
    batch = nn.MicroBatch(inputs, targets, 9, np.zeros(1), global_rows=2, lengths=np.array([5, 3]))
    x = rng.normal(size=(2, 5, HIDDEN))
    y, saved = layer.forward(x, batch)
    dy = None if y is None else rng.normal(size=y.shape)
    before = (x.copy(), np.copy(dy))
    dx = layer.backward(saved, dy, batch)
    assert np.array_equal(x, before[0]) and np.array_equal(dy, before[1])

    def objective():
        batch.loss[:] = 0
        y, _ = layer.forward(x, batch)
        return batch.loss[0] + (0 if y is None else (y * dy).sum())

    for array, grad in [(p.data, p.grad) for p in layer.parameters()] + [(x, dx)] * (dx is not None):
        numeric = np.zeros(array.shape)
        for index in np.ndindex(array.shape):
            value = array[index]
            array[index] = value + 1e-6
            above = objective()
            array[index] = value - 1e-6
            numeric[index], array[index] = (above - objective()) / 2e-6, value
        np.testing.assert_allclose(grad, numeric, rtol=1e-6, atol=1e-7)
