"""One layer by itself, with sizes that no tp divides, so that a flat buffer needs padding too."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpar.learn.course.bench import Bench, normal

TOKENS, INPUTS, OUTPUTS, VOCAB = 48, 53, 71, 131


def _passes(bench: Bench, layer: Any, order: str, inputs: Any, gradients: Any) -> None:
    """`inputs` and `gradients` make the arguments of a pass, so that only the layer can keep those alive."""
    grads = [parameter.grad for parameter in getattr(layer, "parameters", ())]  # the optimizer has only these arrays
    in_flight, held_with = 0, {0: bench.held()}  # the memory when there first were so many micro-batches in flight
    for letter in order:
        if letter == "F":
            bench.see("the result of forward", bench.call(layer, "forward", *inputs()))
            in_flight += 1
        else:
            bench.see("the result of backward", bench.call(layer, "backward", *gradients()))
            for grad in grads:
                bench.see("grad, to which backward adds in place,", grad)
            in_flight -= 1
        now = bench.held()
        bench.hold("what is still kept once a micro-batch has finished", now - held_with.setdefault(in_flight, now))
        bench.hold("what is kept between forward and backward", now - held_with[0], spare=3)


def column_parallel(bench: Bench, order: str, is_sharded: bool = False) -> Any:
    layer = bench.course.layers.ColumnParallelLinear(bench.grid, ["q", "k", "v"], INPUTS, OUTPUTS)
    shape = (3, TOKENS, len(layer.parameters[0].data))
    if is_sharded:
        layer = bench.course.zero3.Sharded(bench.grid, layer)
    _passes(
        bench, layer, order, lambda: normal(bench.shared, 1, TOKENS, INPUTS), lambda: [[*normal(bench.own, *shape)]]
    )
    return layer


def row_parallel(bench: Bench, order: str, may_write: bool = True) -> None:
    inputs = INPUTS if may_write else OUTPUTS  # so that dx would fit into dy
    layer = bench.course.layers.RowParallelLinear(bench.grid, "out", inputs, OUTPUTS)

    def gradients() -> Any:
        dy = normal(bench.shared, TOKENS, OUTPUTS)
        dy.flags.writeable = may_write
        return [dy]

    _passes(bench, layer, order, lambda: normal(bench.own, 1, TOKENS, layer.weight.data.shape[1]), gradients)


def embedding(bench: Bench, order: str, tokens: Sequence[int] = range(VOCAB)) -> None:
    """By default, each token of the vocabulary comes once, so the edges of the shares are tried."""
    layer, random = bench.course.layers.VocabParallelEmbedding(bench.grid, "table", VOCAB, INPUTS), bench.shared
    _passes(bench, layer, order, lambda: [random.permutation(tokens)], lambda: normal(random, 1, len(tokens), INPUTS))


def cross_entropy(bench: Bench, order: str, ignored: float = 0, mean: float = 0, spread: float = 1) -> None:
    layers, tp, random = bench.course.layers, bench.grid.tp, bench.shared
    if mean or spread > 1:
        bench.tolerance = 1e-3  # float32 has only four digits after the point there

    def inputs() -> Any:
        logits = mean + spread * normal(random, VOCAB, VOCAB)
        targets = np.where(random.random(VOCAB) < ignored, layers.IGNORE, random.permutation(VOCAB))
        target_count = int(random.integers(400, 600))
        return logits[:, layers.share(VOCAB, tp.rank, tp.size)].copy(), targets, target_count

    _passes(bench, layers.VocabParallelCrossEntropy(bench.grid, VOCAB), order, inputs, list)


def sharded(bench: Bench, order: str) -> None:
    bench.held()  # from before the layer is built, so that an array which replaces one of its own is no growth
    layer = column_parallel(bench, order, is_sharded=True)
    bench.see("self.own_grad", layer.own_grad)
    layer.gather()
    buffers = [parameter.data.base for parameter in layer.places]
    if buffers[0] is None or any(buffer is not buffers[0] for buffer in buffers):
        bench.find("memory", "after gather, the parameters' data are not views of one buffer")
