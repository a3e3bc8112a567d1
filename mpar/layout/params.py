"""A parameter is declared once, before anything is allocated. From that, each rank knows its blocks.

A local array joins this rank's share of each part along the split axis. GPT-2's fused QKV at tp 2:

    checkpoint   [ q0 q1 | k0 k1 | v0 v1 ]
    tp rank 0    [ q0 k0 v0 ]          tp rank 1    [ q1 k1 v1 ]

Arrays keep the orientation they have in the Hugging Face checkpoint, so no block is ever transposed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mpar.arrays import Array
from mpar.layout.blocks import Box, Shape, Shard, flat_boxes, plan_moves, replaced, shard_range


class Part(NamedTuple):
    """A box of one checkpoint tensor that is split over the tp ranks by itself."""

    name: str
    shape: Shape  # of the whole tensor
    box: Box

    @staticmethod
    def whole(name: str, shape: Shape) -> "Part":
        return Part(name, shape, Box.whole(shape))


class Block(NamedTuple):
    """A box of a checkpoint tensor and its place in a flat local array."""

    name: str
    shape: Shape  # of the whole tensor
    box: Box
    start: int  # the flat array, from here, holds `frame` in row-major order
    frame: Box  # in the tensor's coordinates, so that it contains `box`

    def shard(self, flat: Array, prefix: str = "") -> Shard:
        frame = flat[self.start : self.start + self.frame.size].reshape(self.frame.shape)
        return Shard(prefix + self.name, self.shape, self.box.offset, frame[self.box.within(self.frame)])


@dataclass(frozen=True)
class ParamSpec:
    parts: tuple[Part, ...]
    axis: int | None = None  # the axis split over tp; None if every tp rank holds it all
    mean: float = 0.0  # of the random initial values
    std: float = 0.0
    partial_over_tp: bool = False  # each tp rank sees only some tokens, so the gradients must be summed
    expert: int | None = None

    def __str__(self) -> str:
        words = [" + ".join(str(list(part.box.shape)) for part in self.parts)]
        words.append("whole on every tp rank" if self.axis is None else f"split over tp along axis {self.axis}")
        if self.partial_over_tp:
            words.append("with a partial gradient")
        if self.expert is not None:
            words.append(f"in expert {self.expert}")
        return " ".join(words)

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def size(self) -> int:
        return sum(part.box.size for part in self.parts)

    @property
    def decays(self) -> bool:
        return len(self.parts[0].shape) >= 2

    def dims_mapping(self, mesh_axes: Sequence[str]) -> tuple[int, ...]:
        """For each tensor axis, the mesh axis that splits it, or -1."""
        axes = range(len(self.parts[0].shape))
        return tuple(mesh_axes.index("tp") if axis == self.axis else -1 for axis in axes)

    def shares(self, tp: int, rank: int) -> list[Box]:
        """This rank's box of each part."""
        if self.axis is None:
            return [part.box for part in self.parts]
        boxes = []
        for part in self.parts:
            first, own = part.box.offset[self.axis], shard_range(part.box.shape[self.axis], tp, rank)
            boxes.append(part.box.along(self.axis, range(first + own.start, first + own.stop)))
        return boxes

    def local_shape(self, tp: int, rank: int) -> Shape:
        shares, axis = self.shares(tp, rank), self.axis or 0
        return replaced(shares[0].shape, axis, sum(box.shape[axis] for box in shares))

    def blocks(self, tp: int, rank: int, flat: range | None = None) -> list[Block]:
        """The blocks in elements `flat` of the local array (default: all), counted from flat.start."""
        shape, shares, axis = self.local_shape(tp, rank), self.shares(tp, rank), self.axis or 0
        size = math.prod(shape)
        frames = flat_boxes(shape, 0, size) if flat is None else flat_boxes(shape, flat.start, min(flat.stop, size))
        places, end = [], 0
        for share in shares:
            places.append(Box.whole(shape).along(axis, range(end, end + share.shape[axis])))
            end += share.shape[axis]
        blocks = []
        for move in plan_moves(places, frames):
            part, shift = self.parts[move.source], (places[move.source].offset, shares[move.source].offset)
            start = sum(frame.size for frame in frames[: move.target])
            frame = frames[move.target].moved(*shift)
            blocks.append(Block(part.name, part.shape, move.box.moved(*shift), start, frame))
        return blocks


def tensor_shapes(specs: Sequence[ParamSpec]) -> dict[str, Shape]:
    """The checkpoint tensors behind some parameters, in order."""
    return {part.name: part.shape for spec in specs for part in spec.parts}
