"""What a layer is, and what it is handed. Nothing is global."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.comm.group import Group
from mpar.errors import UsageError
from mpar.layout.blocks import Shape, plan_moves
from mpar.layout.params import ParamSpec, Part
from mpar.nn.batch import MicroBatch
from mpar.ops import Ops, random


@dataclass(eq=False)
class Parameter:
    """This rank's part of a declared parameter. `data` and `grad` become views of the optimizer's buffers."""

    spec: ParamSpec
    shape: Shape
    data: Array = None
    grad: Array = None
    context: "Context | None" = field(default=None, repr=False)  # whose groups it is split over


@dataclass
class Context:
    ops: Ops = field(default_factory=Ops)
    tp: Group = field(default_factory=Group)
    ep: Group = field(default_factory=Group)  # the ranks that share out the experts
    sequence_parallel: bool = False
    dropout: float = 0.0
    seed: int = 0
    parameters: dict[str, Parameter] = field(default_factory=dict)
    _parts: dict[str, list[Part]] = field(default_factory=dict, init=False, repr=False)  # by checkpoint tensor

    def declare(self, spec: ParamSpec) -> Parameter:
        """Declaring a name again gives the same parameter, which is how weights are tied. The first sets its values."""
        if tied := self.parameters.get(spec.name):
            if replace(spec, mean=tied.spec.mean, std=tied.spec.std) != tied.spec:
                raise UsageError(
                    f"two layers declare {spec.name}: one as {tied.spec}, and one as {spec}. "
                    "Layers that share a weight must hold it alike, and others need different names"
                )
            return tied
        for part in spec.parts:
            others = self._parts.setdefault(part.name, [])
            if any(other.shape != part.shape or plan_moves([other.box], [part.box]) for other in others):
                raise UsageError(f"two layers declare {part.name}, one of them fused with others; rename one")
            others.append(part)
        self.parameters[spec.name] = Parameter(spec, spec.local_shape(self.tp.size, self.tp.rank), context=self)
        return self.parameters[spec.name]

    def replicated(self, name: str, shape: Shape, mean: float = 0.0, std: float = 0.0) -> Parameter:
        """A parameter applied to [batch, seq/sp, hidden], so that a rank may see only some of its tokens."""
        return self.declare(ParamSpec((Part.whole(name, shape),), None, mean, std, self.sequence_parallel))

    def positions(self, batch: MicroBatch) -> range:
        """This rank's positions in a [batch, seq/sp, hidden] array."""
        return self.tp.share(batch.length) if self.sequence_parallel else range(batch.length)

    def noise(self, name: str, batch: MicroBatch, *axes: range) -> random.Noise | None:
        """Dropout for rows [batch, *axes], where `axes` gives their global indices. None when it is off."""
        if not (self.dropout and batch.training):
            return None
        seeds = np.array(random.key(self.seed, "dropout", name, batch.step))
        for axis in (batch.rows, *axes):
            seeds = random.bits(seeds[..., None], np.arange(axis.start, axis.stop))
        return random.Noise(self.ops.xp.asarray(seeds[..., None]), self.dropout)


class Layer(ABC):
    @abstractmethod
    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        """The output, and what backward will need."""

    @abstractmethod
    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        """The gradient of the input."""

    def parameters(self) -> list[Parameter]:
        """Those among this layer's attributes, its sublayers and its lists, tuples and dicts, in order."""
        return list(dict.fromkeys(_parameters_in(list(vars(self).values()))))


def _parameters_in(value: object) -> Iterator[Parameter]:
    if isinstance(value, Parameter):
        yield value
    elif isinstance(value, Layer):
        yield from value.parameters()
    elif isinstance(value, list | tuple | deque | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parameters_in(item)
