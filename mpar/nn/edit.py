"""A model that starts from another, with some of its layers wrapped or replaced."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mpar.errors import UsageError
from mpar.layout.params import tensor_shapes
from mpar.nn.context import Context
from mpar.nn.layer import Layer
from mpar.nn.linear import Linear
from mpar.nn.model import Model

Edit = Callable[[Context, Layer], Layer]


@dataclass(frozen=True, eq=False, kw_only=True)
class EditedModel(Model):
    """It reads files as its `base` does."""

    base: Model

    def summary(self) -> str:
        return f"from {self.base.summary()}"

    def notices(self) -> list[str]:
        return self.base.notices()

    @property
    def asked_balance(self) -> float | None:
        return self.base.asked_balance

    @cached_property
    def _names(self) -> set[str]:
        return set(tensor_shapes(self.specs))

    def weight_named(self, key: str) -> str | None:
        return key if key in self._names else self.base.weight_named(key)


def edited(base: Model, edit: Edit, **changes: Any) -> Model:
    """`edit(ctx, layer)` meets every layer of `base`, each after those within it, and returns the one to use.

    `changes` are to the other arguments of `Model`.
    """

    def units(ctx: Context) -> Sequence[Layer]:
        ctx.may_fuse = False  # a fused block reaches into its layers, so they could not be replaced
        edited_units: list[Layer] = _rewritten(list(base.units(ctx)), ctx, edit, {})
        return edited_units

    model = EditedModel(
        units,
        base.vocab,
        base.positions,
        base.tp_divides,
        base.config,
        kv_heads=base.kv_heads,
        train_only=base.train_only,
        base=base,
    )
    return replace(model, **changes)


def _rewritten(value: Any, ctx: Context, edit: Edit, done: dict[Layer, Layer]) -> Any:
    """`done` has what has become of each layer, since one may be held in several places."""
    if type(value) in (list, tuple):
        items = [_rewritten(item, ctx, edit, done) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
    if not isinstance(value, Layer):
        return value
    if value not in done:
        done[value] = value
        for name, member in list(vars(value).items()):
            vars(value)[name] = _rewritten(member, ctx, edit, done)
        done[value] = _checked(value, edit(ctx, value))
    return done[value]


def _checked(old: Layer, new: object) -> Layer:
    if not isinstance(new, Layer):
        raise UsageError(f"an edit must return a layer, if only the one that it was given, and not {new!r}")
    if new is not old and isinstance(old, Linear) and old.weight.spec.expert is not None:
        raise UsageError(
            f"{old.weight.spec.name} is an expert's, and its mixture multiplies by it directly; "
            "leave it, or replace the whole MixtureOfExperts"
        )
    return new
