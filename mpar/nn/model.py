"""A model is a value: a function that gives its units, and the few numbers that a job needs to know.

The built-in families and a user's `--model FILE.py` are the same kind of thing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mpar.layout.params import ParamSpec
from mpar.nn.context import Context
from mpar.nn.layer import Layer


@dataclass(frozen=True, eq=False)
class Model:
    """`units(ctx)` gives the embedding, then each block, then the head, which ends in the loss.

    It must declare the same parameters for any `ctx`, and allocate nothing. A pipeline's stages each take some units
    in a row. Two units that declare the same name share that weight, even on different stages.
    """

    units: Callable[[Context], Sequence[Layer]]
    vocab: int
    positions: int  # the longest sequence
    tp_divides: Mapping[str, int] = field(default_factory=dict)  # such as {"attention heads": 12}
    config: Mapping[str, Any] = field(default_factory=dict)  # JSON, which checkpoints and packs keep
    kv_heads: int | None = field(default=None, kw_only=True)  # tp may divide these, or be a multiple of them
    train_only: Sequence[str] = field(default=(), kw_only=True)  # the default of --train_only

    def specs_by_unit(self, sequence_parallel: bool = False) -> list[list[ParamSpec]]:
        """The declarations of each unit, with every expert."""
        if sequence_parallel not in self._declared:
            units = self.units(Context(sequence_parallel=sequence_parallel))
            self._declared[sequence_parallel] = [[p.spec for p in unit.parameters()] for unit in units]
        return self._declared[sequence_parallel]

    @cached_property
    def _declared(self) -> dict[bool, list[list[ParamSpec]]]:
        return {}

    @cached_property
    def specs(self) -> tuple[ParamSpec, ...]:
        """Each parameter once, in order."""
        by_name = {spec.name: spec for specs in self.specs_by_unit() for spec in specs}
        return tuple(by_name.values())

    @cached_property
    def size(self) -> int:
        return sum(spec.size for spec in self.specs)

    @cached_property
    def quick_size(self) -> int:
        """`size`, for a model that may be too large even to declare."""
        return self.size

    @property
    def layers(self) -> int:
        """The number of blocks."""
        return len(self.specs_by_unit()) - 2

    @cached_property
    def experts(self) -> int:
        """In a layer that has them."""
        return len({spec.expert for spec in self.specs if spec.expert is not None})

    @cached_property
    def tied(self) -> str | None:
        """The name of a weight that the embedding and the head both use."""
        embedding, *_, head = self.specs_by_unit()
        in_head = {spec.name for spec in head}
        return next((spec.name for spec in embedding if spec.name in in_head), None)

    @cached_property
    def own_layers(self) -> list[str]:
        """The names of the classes of its layers that are not mpar's."""
        classes = {type(layer) for unit in self.units(Context()) for layer in unit.layers_within()}
        return sorted(kind.__name__ for kind in classes if not kind.__module__.startswith("mpar.nn."))

    # What follows concerns files and messages. The built-in families have their own versions.

    def summary(self) -> str:
        return f"{self.layers} layers"

    def notices(self) -> list[str]:
        return []

    @property
    def asked_balance(self) -> float | None:
        """The weight of a balance loss that its config turns on."""
        return None

    @property
    def eps_key(self) -> str | None:
        """The key of its config that sets the norms' epsilon."""
        return None

    @property
    def module_order(self) -> list[str]:
        """Words in its tensors' names, in the order in which transformers makes a block's modules."""
        return []

    def changes_since(self, config: Mapping[str, Any]) -> list[str]:
        """How this model differs from the one that had `config`."""
        return [key for key in {**config, **self.config} if config.get(key) != self.config.get(key)]

    def weight_named(self, key: str) -> str | None:
        """The parameter that a file's tensor stands for, or None if it is one to pass over."""
        return key

    def exported_config(self, dtype: str, dropout: float | None) -> dict[str, Any]:
        """The config.json for weights of that type. With `dropout`, any rates in it are set to that."""
        return dict(self.config)
