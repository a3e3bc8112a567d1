import numpy as np
import pytest

from mpar import nn
from mpar.ops import Ops

pytestmark = pytest.mark.mpi(min_size=2)


class Scale(nn.Layer):
    def __init__(self, ctx, partial):
        self.ops, self.gain = ctx.ops, ctx.parameter("gain", (6,), partial=partial, mean=1.0)

    def forward(self, x, batch):
        return x * self.gain.data, x

    def backward(self, x, dy, batch):
        self.ops.add_token_sum(self.gain.grad, dy, x)
        return dy * self.gain.data


def context(world, **settings):
    return nn.Context(Ops("float64", world.device.xp), world.group(), **settings)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_split_layers_pass(world, sequence_parallel):
    ctx = context(world, sequence_parallel=sequence_parallel)
    mlp = nn.MLP(ctx, nn.ColumnParallelLinear(ctx, 6, [("up", 7)]), nn.RowParallelLinear(ctx, "down", 7, 6))
    assert len(nn.check_gradients(nn.Residual(nn.RMSNorm(ctx, "norm", 6), mlp), (2, 5, 6))) == 6


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_wrong_word_on_whether_a_gradient_is_partial_is_found(world, sequence_parallel):
    right, wrong = (["tp"], []) if sequence_parallel else ([], ["tp"])
    assert "gain" in nn.check_gradients(Scale(context(world, sequence_parallel=sequence_parallel), right), (2, 5, 6))
    with pytest.raises(nn.GradientError) as raised:
        nn.check_gradients(Scale(context(world, sequence_parallel=sequence_parallel), wrong), (2, 5, 6))
    assert list(raised.value.errors) == ["gain"]


@pytest.mark.parametrize("mode", ["ring", "ulysses"])
def test_attention_over_a_split_sequence_passes_from_a_shape_and_from_a_ranks_own_array(world, mode):
    ctx = nn.Context(Ops("float64", world.device.xp), cp=world.group(), cp_mode=mode)
    qkv, out = nn.ColumnParallelLinear(ctx, 4, [("qkv", 12)]), nn.RowParallelLinear(ctx, "out", 4, 4)
    layer = nn.Attention(ctx, "attention", qkv, out, heads=2, rotary=nn.Rotary(ctx.ops, 2, 10.0), window=3)
    own = np.random.default_rng(world.rank).normal(size=(1, 2, 4))
    assert nn.check_gradients(layer, (1, 5, 4)).keys() == nn.check_gradients(layer, own).keys()
