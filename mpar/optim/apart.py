"""Parameters that the optimizer does not hold as their layers declared them. The layers need not know.

A frozen parameter has no gradient. And the tensors of a fused one may be in different groups, as when only the keys are
frozen; then the optimizer holds each by itself.

    the optimizer's     [ q ]   [ k ]   [ v ]       k has no gradient, state or message
    the layer's         [ q k v ]                   joined for each pass

A layer that asks for the gradient of either kind gets a scratch array, for one backward.
"""

from collections.abc import Sequence
from typing import Any

from mpar.arrays import Array, DType
from mpar.nn import Context, Layer, MicroBatch, Parameter, Sequential
from mpar.optim.groups import Groups


class Apart:
    """A layer's `parameter`, and the `parts` that the optimizer holds. A frozen parameter is its own only part."""

    def __init__(self, parameter: Parameter, parts: Sequence[Parameter], xp: Any, grad_dtype: DType) -> None:
        self.parameter, self.parts, self.xp, self.grad_dtype = parameter, parts, xp, grad_dtype
        self.axis = parameter.spec.axis or 0
        self.scratch: Array = None
        parameter.free_grad(self._allocate_scratch)

    def _allocate_scratch(self) -> None:
        self.parameter.grad = self.scratch = self.xp.zeros(self.parameter.shape, self.grad_dtype)

    def join_weights(self) -> None:
        if len(self.parts) > 1:
            self.parameter.data = self.xp.concatenate([part.data for part in self.parts], axis=self.axis)

    def free_weights(self) -> None:
        if len(self.parts) > 1:
            self.parameter.data = None

    def hand_over_gradients(self) -> None:
        if self.scratch is None:
            return
        start = 0
        for part in self.parts:
            stop = start + part.shape[self.axis]
            if not part.is_frozen:
                part.grad += self.scratch[(*[slice(None)] * self.axis, slice(start, stop))]
            start = stop
        self.scratch = None
        self.parameter.free_grad(self._allocate_scratch)


class HeldApart(Layer):
    """Goes round a unit that has such parameters."""

    def __init__(self, unit: Layer, apart: Sequence[Apart]) -> None:
        self.unit, self.apart = unit, apart

    def parameters(self) -> list[Parameter]:
        parts = {each.parameter: each.parts for each in self.apart}
        return [part for parameter in self.unit.parameters() for part in parts.get(parameter, [parameter])]

    def forward(self, x: Array, batch: MicroBatch) -> tuple[Array, Any]:
        for each in self.apart:
            each.join_weights()
        y, saved = self.unit.forward(x, batch)
        for each in self.apart:
            each.free_weights()
        return y, saved

    def backward(self, saved: Any, dy: Array, batch: MicroBatch) -> Array:
        for each in self.apart:
            each.join_weights()
        dx = self.unit.backward(saved, dy, batch)
        for each in self.apart:
            each.free_weights()
            batch.defer(each.hand_over_gradients)  # after whatever the unit has deferred
        return dx


def held_apart(units: Sequence[Layer], groups: Groups, ctx: Context, grad_dtype: DType) -> list[Layer]:
    """The same units, with their frozen parameters marked."""
    apart = {}
    for parameter in Sequential(*units).parameters():
        parts, specs = [parameter], groups.split(parameter.spec)
        if len(specs) > 1:
            own = parameter.context or ctx
            parts = [Parameter(spec, spec.local_shape(own.degrees, own.at), context=own) for spec in specs]
        for part in parts:
            part.is_frozen = groups.is_frozen(part.spec.name)
        if len(parts) > 1 or parameter.is_frozen:
            apart[parameter] = Apart(parameter, parts, ctx.ops.xp, grad_dtype)

    wrapped = []
    for unit in units:
        its_own = [apart[parameter] for parameter in unit.parameters() if parameter in apart]
        wrapped.append(HeldApart(unit, its_own) if its_own else unit)
    return wrapped
