"""The angles of rotary positions."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from mpar.arrays import Array, DType
from mpar.nn.batch import MicroBatch
from mpar.ops import Ops, portable


class Rotary:
    """`scaling` is transformers' description: a `rope_type` of "default", "linear" or "llama3", and its numbers."""

    def __init__(self, ops: Ops, head_dim: int, theta: float, scaling: Mapping[str, float | str] | None = None) -> None:
        self.ops = ops
        exponents = np.arange(0, head_dim, 2) / head_dim
        self.frequencies = _scaled(portable.exp(-exponents * portable.log(np.array([float(theta)]))), scaling or {})
        self._tables: tuple[Array, ...] = ()

    def tables(self, length: int) -> tuple[Array, ...]:
        """cos, sin and -sin, each [length, head_dim/2]."""
        if not self._tables or len(self._tables[0]) < length:
            tables = _tables(tuple(self.frequencies), length, self.ops.wide_dtype)
            self._tables = tuple(self.ops.xp.asarray(table) for table in tables)
        return tuple(table[:length] for table in self._tables)

    def tables_for(self, batch: MicroBatch) -> tuple[Array, ...]:
        """The same for the positions of a micro-batch's tokens."""
        tables = self.tables(batch.whole_length)
        if batch.whole is None:
            return tables
        return tuple(self.ops.xp.concatenate([table[run.start : run.stop] for run in batch.runs]) for table in tables)


@lru_cache(maxsize=1)  # a plan builds the same model many times
def _tables(frequencies: tuple[float, ...], length: int, wide: DType) -> tuple[Array, ...]:
    # Other stacks form the angles in float32, which rounds them visibly. Unless in float64, so does mpar.
    angles = np.arange(length, dtype=wide)[:, None] * np.array(frequencies).astype(wide)
    sin, cos = portable.sin_cos(angles.astype(np.float64))
    return tuple(table.astype(wide) for table in (cos, sin, -sin))


def _scaled(frequencies: Array, scaling: Mapping[str, float | str]) -> Array:
    kind = scaling.get("rope_type", "default")
    if kind == "default":
        return frequencies
    slowed = frequencies / float(scaling["factor"])
    if kind == "linear":
        return slowed
    # Llama 3 keeps the frequencies that turn often within the original context, and slows those that don't.
    turns = frequencies * (float(scaling["original_max_position_embeddings"]) / (2 * math.pi))
    few, many = float(scaling["low_freq_factor"]), float(scaling["high_freq_factor"])
    kept = np.clip((turns - few) / (many - few), 0, 1)
    return kept * frequencies + (1 - kept) * slowed
