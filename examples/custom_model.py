"""A model of your own, with a layer of your own: a learned gain on each attention head's output.

mpirun -n 4 python -m mpar.train --model examples/custom_model.py --data synthetic --seq_len 16 --tp 2 --pp 2
python examples/custom_model.py     # checks the new layer's backward, alone or under mpirun
"""

from typing import Any

import mpar
from mpar import nn
from mpar.ops import Ops

VOCAB, HIDDEN, HEADS, HEAD_DIM, BLOCKS = 256, 64, 4, 16, 4


class HeadGain(nn.Layer):
    """[batch, seq, heads/tp * head_dim] -> the same. A rank has the gains of its own heads, so nothing is sent."""

    def __init__(self, ctx: nn.Context, name: str) -> None:
        self.ops = ctx.ops  # every sum goes through these, which is what makes --exact exact
        self.gain = ctx.parameter(f"{name}.weight", (HEADS,), split={"tp": 0}, mean=1.0)

    def forward(self, x: Any, batch: nn.MicroBatch) -> tuple[Any, Any]:
        heads = x.reshape(*x.shape[:2], len(self.gain.data), HEAD_DIM)  # [batch, seq, heads/tp, head_dim]
        y = heads * self.gain.data[:, None]
        return y.reshape(x.shape), heads

    def backward(self, heads: Any, dy: Any, batch: nn.MicroBatch) -> Any:
        dheads = dy.reshape(heads.shape)
        dgain = self.ops.dot(self.ops.wide(dheads), self.ops.wide(heads))  # [batch, seq, heads/tp, 1]
        batch.defer(lambda: self.ops.add_token_sum(self.gain.grad, dgain[..., 0]))  # a schedule may put this off
        dx = dheads * self.gain.data[:, None]
        return dx.reshape(dy.shape)


def block(ctx: nn.Context, name: str, rotary: nn.Rotary) -> nn.Layer:
    qkv = nn.ColumnParallelLinear(ctx, HIDDEN, [(f"{name}.{part}", HIDDEN) for part in "qkv"], bias=False)
    out = nn.Sequential(HeadGain(ctx, f"{name}.gain"), nn.RowParallelLinear(ctx, f"{name}.out", HIDDEN, HIDDEN))
    attention = nn.Attention(ctx, f"{name}.attention", qkv, out, heads=HEADS, rotary=rotary)
    up = nn.ColumnParallelLinear(ctx, HIDDEN, [(f"{name}.up", 4 * HIDDEN)])
    mlp = nn.MLP(ctx, up, nn.RowParallelLinear(ctx, f"{name}.down", 4 * HIDDEN, HIDDEN))
    return nn.Sequential(
        nn.Residual(nn.RMSNorm(ctx, f"{name}.attention_norm", HIDDEN), attention, nn.Dropout(ctx, f"{name}.drop")),
        nn.Residual(nn.RMSNorm(ctx, f"{name}.mlp_norm", HIDDEN), mlp),
        name=name,  # golden packs and --check see the output of a layer that has a name
    )


def units(ctx: nn.Context) -> list[nn.Layer]:
    rotary = nn.Rotary(ctx.ops, HEAD_DIM, theta=10000.0)
    embedding = nn.VocabParallelEmbedding(ctx, "table", VOCAB, HIDDEN)
    blocks = [block(ctx, f"blocks.{index}", rotary) for index in range(BLOCKS)]
    logits = nn.ColumnParallelLinear(ctx, HIDDEN, [("table", VOCAB)], bias=False)  # the same name ties the weight
    head = nn.Sequential(nn.RMSNorm(ctx, "norm", HIDDEN), logits, nn.VocabParallelCrossEntropy(ctx, VOCAB))
    return [embedding, *blocks, head]


model = nn.Model(units, vocab=VOCAB, positions=1024, tp_divides={"attention heads": HEADS})

if __name__ == "__main__":
    with mpar.connect(device="cpu") as world:
        ctx = nn.Context(Ops("float64"), world.group())
        errors = nn.check_gradients(block(ctx, "block", nn.Rotary(ctx.ops, HEAD_DIM, 10000.0)), (2, 5, HIDDEN))
        world.say(f"{len(errors)} gradients agree with finite differences, to within {max(errors.values()):.0e}")
