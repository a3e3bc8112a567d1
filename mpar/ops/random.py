"""Random numbers with no state: each is a hash of a key and a global index.

So a rank makes only its own blocks, every layout gets the same values, a second forward pass gets the
same dropout masks, and a checkpoint has no generator to save. Only integer arithmetic is used, which is
the same on every machine. The hash is SplitMix64's.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from mpar.arrays import Array, DType, module_of
from mpar.layout.blocks import Box, Shape

_u64 = np.uint64


def key(*words: object) -> np.uint64:
    """A key for one use, such as (seed, "dropout", layer name, step)."""
    return _u64(int.from_bytes(hashlib.sha256(" ".join(map(str, words)).encode()).digest()[:8], "little"))


def bits(keys: Array, index: Array) -> Array:
    """64 random bits for each index. `keys` is one key, or an array of earlier results."""
    z = index.astype(_u64) * _u64(0x9E3779B97F4A7C15) + keys
    z ^= z >> _u64(30)
    z *= _u64(0xBF58476D1CE4E5B9)
    z ^= z >> _u64(27)
    z *= _u64(0x94D049BB133111EB)
    z ^= z >> _u64(31)
    return z


def normal(use: np.uint64, shape: Shape, box: Box, std: float) -> Array:
    """A box of a tensor of bell-shaped values, on the host. They are exact in bfloat16.

    Each is the sum of four uniform numbers, as a true normal would need a logarithm from libm.
    """
    index = np.zeros((), np.int64)
    for length, start, count in zip(shape, box.offset, box.shape, strict=True):
        index = index[..., None] * length + np.arange(start, start + count)
    quarters = bits(use, index.ravel()).astype("<u8", copy=False).view("<u2").reshape(-1, 4).astype(np.float32)
    total = quarters @ np.ones(4, np.float32)  # small integers, so exact in any order
    total -= 2 * 65535
    total *= np.float32(std * math.sqrt(3) / 65536)
    word = total.view(np.uint32)  # round to bfloat16, the upper half, with ties to even
    word += 0x7FFF + (word >> 16 & 1)
    word &= 0xFFFF0000
    return total.reshape(box.shape)


def shuffled(use: np.uint64, index: Array, count: int) -> Array:
    """Where a random permutation of range(count) sends each index. The permutation is never stored.

    A Feistel network permutes the next power of four; a result that falls outside goes through again.
    """
    half = _u64(((count - 1).bit_length() + 1) // 2)
    low = (_u64(1) << half) - _u64(1)
    result, pending = index.astype(_u64), np.ones(index.shape, bool)
    while pending.any():
        left, right = result[pending] >> half, result[pending] & low
        for round_key in bits(use, np.arange(6)):
            left, right = right, left ^ (bits(round_key, right) & low)
        result[pending] = (left << half) | right
        pending = result >= count
    return result.astype(np.int64)


class Noise(NamedTuple):
    """Dropout for some rows, each with a seed made from its place in the global batch."""

    seeds: Array  # [..., 1]
    rate: float

    @property
    def threshold(self) -> int:
        """A value is dropped if its 64 random bits are less than this."""
        return int(self.rate * 2**64)

    @property
    def factor(self) -> float:
        return 1 / (1 - self.rate)

    def mask(self, width: int, dtype: DType) -> Array:
        """[..., width]: 0 where dropped, and 1 / (1 - rate) where kept."""
        return self.mask_at(module_of(self.seeds).arange(width), dtype)

    def mask_at(self, columns: Array, dtype: DType) -> Array:
        """The same for any columns."""
        kept = bits(self.seeds, columns) >= _u64(self.threshold)
        return kept.astype(dtype) * self.factor
