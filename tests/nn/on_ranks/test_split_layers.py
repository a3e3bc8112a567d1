import math

import numpy as np
import pytest

from mpar import nn
from mpar.arrays import to_host
from mpar.ops import Ops

pytestmark = pytest.mark.mpi(min_size=3)


def context(world):
    return nn.Context(Ops("float64", world.device.xp), world.group())


def batch(xp, targets):
    return nn.MicroBatch(targets, targets, targets.size, xp.zeros(1))


def test_a_row_parallel_bias_is_added_once(world):
    xp, layer = world.device.xp, nn.RowParallelLinear(context(world), "row", 10, 32)
    for parameter in layer.parameters():
        parameter.data, parameter.grad = xp.zeros(parameter.shape), xp.zeros(parameter.shape)
    layer.bias.data += xp.arange(1, 33)
    micro = batch(xp, np.zeros((2, 3), int))
    y, saved = layer.forward(xp.ones((2, 3, layer.weight.shape[1])), micro)
    layer.backward(saved, xp.ones(y.shape), micro)
    assert (to_host(y) == np.arange(1, 33)).all() and (to_host(layer.bias.grad) == 6).all()


@pytest.mark.parametrize("vocab", [61, 2])
def test_a_vocabulary_that_does_not_divide_adds_nothing_to_the_loss(world, vocab):
    xp, ctx = world.device.xp, context(world)
    layer, micro = nn.VocabParallelCrossEntropy(ctx, vocab), batch(xp, np.array([[0, 1, vocab - 1]]))
    _, saved = layer.forward(xp.zeros((1, 3, len(ctx.tp.share(vocab)))), micro)
    grad = ctx.tp.all_gather(layer.backward(saved, None, micro), axis=-1, length=vocab, why="test")
    assert to_host(ctx.tp.all_reduce(micro.loss, why="test"))[0] == pytest.approx(math.log(vocab), abs=1e-14)
    np.testing.assert_allclose(to_host(grad)[0], (1 / vocab - np.eye(vocab)[micro.targets[0]]) / 3, atol=1e-16)
