"""The one form into which every candidate is read, be it a dump, a checkpoint or a recording.

    batch -> forward -> gradients -> clip -> update -> replicas

A step is tensors under keys such as `grad/<name>`, each of which is the result of one of those links.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mpar.arrays import SIGNIFICANT_BITS, Array
from mpar.files.pack import TOKEN_KEYS
from mpar.golden.keys import kind_of
from mpar.golden.rules import Setting
from mpar.golden.tolerance import distance
from mpar.layout.blocks import TensorInfo

LINKS = ("batch", "forward", "gradients", "clip", "update", "replicas")
OF_PASSES = frozenset(("act", "token_loss", "loss", "dact", "grad"))  # the kinds that forward and backward give
LINK_OF_KIND = dict.fromkeys(TOKEN_KEYS, "batch") | dict.fromkeys(OF_PASSES, "forward")
LINK_OF_KIND |= {"dact": "gradients", "grad": "gradients", "grad_norm": "clip", "clipped": "clip"}


def link_of(key: str) -> str:
    """An optimizer's states have names of their own, so whatever is left is of the update."""
    return LINK_OF_KIND.get(kind_of(key), "update")


class Clip(NamedTuple):
    """As the step was told to clip."""

    limit: float = 0.0  # 0 for no clip
    epsilon: float = 0.0
    norm_type: float | None = 2  # None: each value is clipped by itself
    groups: Sequence[Collection[str]] = ()  # the weights that share a norm
    calls: Sequence[Collection[str]] = ()  # those that a script gave to each call


class Fault(NamedTuple):
    """One that shows with no reference."""

    link: str
    key: str
    cause: str
    words: str


@dataclass
class Step:
    """What a candidate has of one step, and what that step was told to do."""

    number: int
    settings: dict[str, Setting]  # by the name of each weight that it updates
    clip: Clip
    keys: list[str] = field(default_factory=list)  # those to be judged, in the order of execution
    # A recording also has each link's inputs: `before`, `carried`, `used`, `old`, and `before_` with a state's name.
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)
    read: Callable[[str], Array] = np.array
    handed_over: Collection[str] = ()  # the weights that another optimizer was the last to update

    def has(self, key: str) -> bool:
        return key in self.tensors

    def has_all(self, kind: str) -> bool:
        return all(self.has(f"{kind}/{name}") for name in self.settings)

    def wide(self, key: str) -> Array:
        return self.read(key).astype(np.float64, copy=False)

    def size(self, key: str) -> int:
        return math.prod(self.tensors[key].shape)

    @cached_property
    def squares(self) -> dict[str, float]:
        """Of the gradients that it clips."""
        return {name: distance(self.read(f"grad/{name}")) ** 2 for names in self.clip.groups for name in names}

    def roundoff(self, key: str) -> float:
        """Of the type in which the candidate kept the tensor."""
        return 2.0 ** -SIGNIFICANT_BITS.get(self.tensors[key].dtype.name if self.has(key) else "", 24)
