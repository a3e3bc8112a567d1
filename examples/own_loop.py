"""A training loop of one's own, with tp 2 if the ranks are even in number, and ZeRO-1 over the rest.

The model predicts a token from the one before it.

    mpirun -n 4 python examples/own_loop.py
"""

import numpy as np

import mpar
from mpar import nn
from mpar.comm.axes import connect_axes
from mpar.layout.mesh import AXES, training_mesh
from mpar.models.source import RandomWeights
from mpar.ops import Ops
from mpar.optim.zero import OptimizerOptions, ZeroAdamW

VOCAB, HIDDEN = 61, 32

with mpar.connect() as world:
    tp = 2 if world.size % 2 == 0 else 1
    axes = connect_axes(world, training_mesh({"dp": 1, "sharding": world.size // tp, "pp": 1, "tp": tp}, AXES))
    ctx = nn.Context(Ops("float32", world.device.xp), axes.tp)
    up = nn.ColumnParallelLinear(ctx, HIDDEN, [("gate", 50), ("up", 50)])
    mlp = nn.MLP(ctx, up, nn.RowParallelLinear(ctx, "down", 50, HIDDEN), gated=True)
    model = nn.Sequential(
        nn.VocabParallelEmbedding(ctx, "table", VOCAB, HIDDEN),
        nn.Residual(nn.RMSNorm(ctx, "norm", HIDDEN), mlp),
        nn.ColumnParallelLinear(ctx, HIDDEN, [("head", VOCAB)]),
        nn.VocabParallelCrossEntropy(ctx, VOCAB),
    )
    optimizer = ZeroAdamW.for_model(model, axes, ctx.ops, OptimizerOptions(max_grad_norm=1.0))
    optimizer.load_weights(RandomWeights([parameter.spec for parameter in model.parameters()], seed=0))

    for step in range(1, 61):
        tokens = np.random.default_rng(step).integers(0, VOCAB, (axes.sharding.size, 4, 16))
        mine = tokens[axes.sharding.rank]
        batch = nn.MicroBatch(mine, (7 * mine + 1) % VOCAB, tokens.size, ctx.ops.xp.zeros(1), step)
        _, saved = model.forward(None, batch)
        optimizer.reducer.prepare(model)
        model.backward(saved, None, batch)
        optimizer.reduce()
        optimizer.update(learning_rate=0.01, norm=optimizer.grad_norm())
        optimizer.clear_grads()
        loss = float(axes.world.all_reduce(batch.loss, why="sum the loss")[0])
        world.say(f"step {step}: loss {loss:.3f}")
    assert loss < 0.1
