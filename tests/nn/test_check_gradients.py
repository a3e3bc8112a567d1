import numpy as np
import pytest

from mpar import nn
from mpar.ops import Ops


class Affine(nn.Layer):
    def __init__(self, ctx, fault):
        self.fault = fault
        self.gain = ctx.parameter("gain", (6,), mean=1.0)
        self.bias = ctx.parameter("bias", (6,))

    def forward(self, x, batch):
        return x * self.gain.data + self.bias.data, x

    def backward(self, x, dy, batch):
        self.gain.grad += (dy * x).sum((0, 1)) * (1.1 if self.fault == "gain" else 1)
        if self.fault != "bias":
            self.bias.grad += dy.sum((0, 1))
        if self.fault == "in place":
            dy *= self.gain.data
            return dy
        return dy if self.fault == "the input" else dy * self.gain.data  # right for as long as the gain is 1


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("fault", ["gain", "bias", "the input"])
def test_it_names_the_wrong_tensor_and_no_other(dtype, fault):
    with pytest.raises(nn.GradientError, match=f"finite differences for {fault} ") as raised:
        nn.check_gradients(Affine(nn.Context(Ops(dtype)), fault), (2, 3, 6))
    assert list(raised.value.errors) == [fault]


def test_a_right_layer_passes_and_keeps_its_values():
    layer = Affine(nn.Context(Ops("float64")), None)
    layer.gain.data = mine = np.ones(6)
    errors = nn.check_gradients(layer, (2, 3, 6))
    assert errors.keys() == {"gain", "bias", "the input"} and max(errors.values()) < 1e-7
    assert layer.gain.data is mine and (mine == 1).all()


def test_writing_into_dy_is_a_fault():
    with pytest.raises(nn.GradientError, match="wrote into x or dy"):
        nn.check_gradients(Affine(nn.Context(Ops("float64")), "in place"), (2, 3, 6))


def test_a_whole_model_from_tokens_to_loss():
    ctx = nn.Context(Ops("float64"), dropout=0.2)
    model = nn.Sequential(
        nn.VocabParallelEmbedding(ctx, "table", 5, 8),
        nn.Residual(nn.LayerNorm(ctx, "norm", 8), nn.MixtureOfExperts(ctx, "moe", 8, 6, 3, 2, balance=0.1)),
        nn.Dropout(ctx, "dropout"),
        nn.ColumnParallelLinear(ctx, 8, [("table", 5)], bias=False),
        nn.VocabParallelCrossEntropy(ctx, 5),
    )
    assert {"table.weight", "moe.gate.weight", "moe.experts.2.w2.weight"} <= nn.check_gradients(model).keys()


class Squash(nn.Layer):
    def forward(self, x, batch):
        y = np.tanh(x)
        return y, y

    def backward(self, y, dy, batch):
        return dy * (1 - y * y)


def test_a_layer_just_before_the_loss_may_save_its_output():
    ctx = nn.Context(Ops("float64"))
    assert nn.check_gradients(nn.Sequential(Squash(), nn.VocabParallelCrossEntropy(ctx, 4)), (2, 3, 4), ctx=ctx)


class Deferring(nn.Layer):
    def __init__(self, ctx, fault):
        self.ops, self.fault, self.scratch = ctx.ops, fault, np.zeros((2, 3, 4))
        self.gain = ctx.parameter("gain", (4,), mean=1.0)

    def forward(self, x, batch):
        return x * self.gain.data, x

    def backward(self, x, dy, batch):
        terms = np.multiply(x, dy, out=self.scratch if self.fault == "reuses an array" else None)

        def add():
            zero = 0 * self.gain.data if self.fault == "reads the weights" else 0
            self.ops.add_token_sum(self.gain.grad, terms + zero)

        batch.defer(add)
        return dy * self.gain.data


@pytest.mark.parametrize(("fault", "words"), [("reuses an array", "for gain"), ("reads the weights", "must not read")])
def test_deferred_work_that_a_schedule_would_break_is_found(fault, words):
    assert "gain" in nn.check_gradients(Deferring(nn.Context(Ops("float64")), None), (2, 3, 4))
    with pytest.raises(nn.GradientError, match=words):
        nn.check_gradients(Deferring(nn.Context(Ops("float64")), fault), (2, 3, 4))
