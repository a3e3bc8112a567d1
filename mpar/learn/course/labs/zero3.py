"""Lab: ZeRO-3. A replica keeps only its own stretch of the weights, and has a layer's whole weights only as it runs.

    between passes     own_data   [ . . | b b | . . ]     and own_grad, and Adam's moments
    during forward     data       [ a a | b b | c c ]     of one layer
    during backward    data and grad, of one layer

In place of `ZeroAdamW(grid, stage.parameters)`, write `shard(grid, stage)`. The step stays as it is.
"""

import math
from typing import Any

import numpy as np
from mpi4py import MPI

from mpar.minimal.comm import Array, Grid
from mpar.minimal.layers import Parameter
from mpar.minimal.model import Stage
from mpar.minimal.zero import ZeroAdamW


class Sharded:
    """Stands in for a layer. Its parameters have a padded flat buffer of their own, which exists only during a pass."""

    def __init__(self, grid: Grid, layer: Any) -> None:
        self.dp = grid.dp
        self.layer = layer
        self.shapes = {parameter: parameter.data.shape for parameter in layer.parameters}
        self.places: dict[Parameter, slice] = {}
        size = 0
        for parameter in layer.parameters:
            self.places[parameter] = slice(size, size + parameter.data.size)
            size += parameter.largest_size
        stretch_size = math.ceil(size / grid.dp.size)
        self.padded_size = stretch_size * grid.dp.size
        self.owned = slice(grid.dp.rank * stretch_size, (grid.dp.rank + 1) * stretch_size)

        self.own_data = self.stretch_of({parameter: parameter.data.ravel() for parameter in self.places})
        self.own_grad = np.zeros(stretch_size, np.float32)
        for parameter in self.places:
            parameter.data = parameter.grad = None

    def stretch_of(self, values: dict[Parameter, Any]) -> Array:
        """The owned part of a flat buffer that has these values in the parameters' places."""
        flat = np.zeros(self.padded_size, np.float32)
        for parameter, place in self.places.items():
            flat[place] = values[parameter]
        return flat[self.owned].copy()  # a view would keep it all alive

    def gather(self) -> None:
        data = np.empty(self.padded_size, np.float32)
        self.dp.Allgather(self.own_data, data)
        for parameter, place in self.places.items():
            parameter.data = data[place].reshape(self.shapes[parameter])

    def free(self) -> None:
        for parameter in self.places:
            parameter.data = parameter.grad = None

    def forward(self, *inputs: Any) -> Any:
        self.gather()
        y = self.layer.forward(*inputs)
        self.free()
        return y

    def backward(self, *dy: Array) -> Array:
        self.gather()
        grad = np.zeros(self.padded_size, np.float32)
        for parameter, place in self.places.items():
            parameter.grad = grad[place].reshape(self.shapes[parameter])
        dx = self.layer.backward(*dy)
        summed = np.empty_like(self.own_grad)
        self.dp.Reduce_scatter_block(grad, summed)
        self.own_grad += summed  # the earlier micro-batches are in there
        self.free()
        return dx


class Zero3AdamW(ZeroAdamW):
    """The same update, on the layers' owned stretches laid end to end. No other replica has a copy to be sent it."""

    def __init__(self, units: list[Sharded]) -> None:
        self.xp = np
        self.dp = MPI.COMM_SELF
        self.units = units
        self.data = self.own_data = np.concatenate([unit.own_data for unit in units])
        self.spans: dict[Sharded, slice] = {}
        decays, counts_in_norm, start = [], [], 0
        for unit in units:
            self.spans[unit] = slice(start, start + unit.own_data.size)
            start += unit.own_data.size
            unit.own_data = self.own_data[self.spans[unit]]  # a view, so the update reaches it
            decays.append(unit.stretch_of({each: len(each.whole_shape) == 2 for each in unit.places}))
            counts_in_norm.append(unit.stretch_of({each: not each.is_extra_copy for each in unit.places}))
        self.decays = np.concatenate(decays)
        self.counts_in_norm = np.concatenate(counts_in_norm)
        self.exp_avg = np.zeros_like(self.own_data)
        self.exp_avg_sq = np.zeros_like(self.own_data)
        self.updates = 0

    def reduce(self) -> None:
        """Backward has already summed the gradients over the replicas."""
        self.own_grad = np.concatenate([unit.own_grad for unit in self.units])
        for unit in self.units:
            unit.own_grad.fill(0)


def shard(grid: Grid, stage: Stage) -> Zero3AdamW:
    """Puts a `Sharded` in the place of each of the stage's layers."""
    parts: Any = stage
    parts.layers = [Sharded(grid, layer) for layer in stage.layers]
    units = list(parts.layers)
    if stage.is_first:
        parts.embedding = Sharded(grid, stage.embedding)
        units.append(parts.embedding)
    if stage.is_last:
        parts.head = Sharded(grid, stage.head)
        units.append(parts.head)
    return Zero3AdamW(units)
