"""The angles of rotary positions."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from mpar.arrays import Array, DType
from mpar.errors import UsageError, either
from mpar.nn.batch import MicroBatch
from mpar.nn.layer import Layer
from mpar.ops import Ops, portable
from mpar.ops.attention import Heads

KINDS = ("default", "linear", "llama3", "yarn")


class Rotary:
    """`scaling` is transformers' description: a `rope_type` of "linear", "llama3" or "yarn", and its numbers.

    If `head_dim` is less than that of the attention, the rest of each head is not turned.
    """

    def __init__(self, ops: Ops, head_dim: int, theta: float, scaling: Mapping[str, float | str] | None = None) -> None:
        self.ops = ops
        scaling = scaling or {}
        exponents = np.arange(0, head_dim, 2) / head_dim
        self.frequencies = _scaled(portable.exp(-exponents * _log(theta)), theta, scaling)
        self.magnitude = _magnitude(scaling)
        self._tables: tuple[Array, ...] = ()

    def tables(self, length: int) -> tuple[Array, ...]:
        """cos, sin and -sin, each [length, head_dim/2]."""
        if not self._tables or len(self._tables[0]) < length:
            tables = _tables(tuple(self.frequencies), self.magnitude, length, self.ops.wide_dtype)
            self._tables = tuple(self.ops.xp.asarray(table) for table in tables)
        return tuple(table[:length] for table in self._tables)

    def turn(self, qkv: Array, heads: Heads, batch: MicroBatch, backward: bool = False) -> None:
        """The queries and keys of [batch, seq, fused heads], in place, by their tokens' positions."""
        if not qkv.size:
            return
        positions = None  # which stands for 0, 1, 2, .. in every row
        if batch.position_ids is not None:
            positions = batch.position_ids.ravel()
            qkv = qkv.reshape(1, len(positions), qkv.shape[-1])  # each row has its own, so all go end to end
        elif batch.whole:
            positions = batch.positions
        cos, sin, minus_sin = self.tables(batch.length if positions is None else int(positions.max()) + 1)
        sin = minus_sin if backward else sin
        if positions is not None:
            rows = self.ops.xp.asarray(positions)
            cos, sin = cos[rows], sin[rows]
        self.ops.rotate(qkv, heads, cos, sin)


class Turn(Layer):
    """A step within `Attention`, which hands it arrays that it may write into. Its backward turns the other way."""

    def __init__(self, rotary: Rotary, heads: Heads) -> None:
        self.rotary, self.heads = rotary, heads

    def forward(self, qkv: Array, batch: MicroBatch) -> tuple[Array, None]:
        self.rotary.turn(qkv, self.heads, batch)
        return qkv, None

    def backward(self, saved: None, dqkv: Array, batch: MicroBatch) -> Array:
        self.rotary.turn(dqkv, self.heads, batch, backward=True)
        return dqkv


def _log(x: float) -> float:
    return float(portable.log(np.array([float(x)]))[0])


def _kind(scaling: Mapping[str, float | str]) -> str:
    kind = scaling.get("rope_type", scaling.get("type", "default"))  # older configs say `type`
    if kind not in KINDS:
        raise UsageError(f"rotary scaling has the type {either(KINDS)}, not {kind!r}")
    return str(kind)


def _magnitude(scaling: Mapping[str, float | str]) -> float:
    """YaRN lengthens what it turns."""
    if "attention_factor" in scaling:
        return float(scaling["attention_factor"])
    if _kind(scaling) != "yarn":
        return 1.0
    factor = float(scaling["factor"])
    return default_yarn_magnitude(factor, float(scaling.get("mscale", 0)), float(scaling.get("mscale_all_dim", 0)))


def default_yarn_magnitude(factor: float, mscale: float, mscale_all_dim: float) -> float:
    if mscale and mscale_all_dim:
        return yarn_magnitude(factor, mscale) / yarn_magnitude(factor, mscale_all_dim)
    return yarn_magnitude(factor)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * _log(factor) + 1.0 if factor > 1 else 1.0


@lru_cache(maxsize=1)  # a plan builds the same model many times
def _tables(frequencies: tuple[float, ...], magnitude: float, length: int, wide: DType) -> tuple[Array, ...]:
    # Other stacks form the angles in float32, which rounds them visibly. Unless in float64, so does mpar.
    angles = np.arange(length, dtype=wide)[:, None] * np.array(frequencies).astype(wide)
    sin, cos = portable.sin_cos(angles.astype(np.float64))
    return tuple((magnitude * table).astype(wide) for table in (cos, sin, -sin))


def _scaled(frequencies: Array, theta: float, scaling: Mapping[str, float | str]) -> Array:
    kind = _kind(scaling)
    if kind == "default":
        return frequencies
    slowed = frequencies / float(scaling["factor"])
    if kind == "linear":
        return slowed
    if kind == "yarn":
        kept = _kept_by_yarn(len(frequencies), theta, scaling)
        return kept * frequencies + (1 - kept) * slowed
    # Llama 3 keeps the frequencies that turn often within the original context, and slows those that don't.
    turns = frequencies * (float(scaling["original_max_position_embeddings"]) / (2 * math.pi))
    few, many = float(scaling["low_freq_factor"]), float(scaling["high_freq_factor"])
    kept = np.clip((turns - few) / (many - few), 0, 1)
    return kept * frequencies + (1 - kept) * slowed


def _kept_by_yarn(pairs: int, theta: float, scaling: Mapping[str, float | str]) -> Array:
    """The blend is linear in a pair's number, between those that turn beta_fast and beta_slow times."""
    original = float(scaling["original_max_position_embeddings"])
    fast, slow = float(scaling.get("beta_fast", 32)), float(scaling.get("beta_slow", 1))
    low, high = (pairs * _log(original / (turns * 2 * math.pi)) / _log(theta) for turns in (fast, slow))
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
